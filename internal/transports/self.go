package transports

import "github.com/gouct/gouct/uct/self"

func init() { all = append(all, self.Transport{}) }
