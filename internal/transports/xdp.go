package transports

import "github.com/gouct/gouct/uct/xdp"

func init() { all = append(all, xdp.Transport{}) }
