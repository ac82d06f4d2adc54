package transports

import "github.com/gouct/gouct/uct/tcp"

func init() { all = append(all, tcp.Transport{}) }
