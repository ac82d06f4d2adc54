package transports

import "github.com/gouct/gouct/uct/shm"

func init() { all = append(all, shm.Transport{}) }
