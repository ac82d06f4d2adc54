package transports

import "github.com/gouct/gouct/uct/verbs"

func init() { all = append(all, verbs.UD{}) }
