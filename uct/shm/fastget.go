package shm

import (
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

func (f *fastPath) GetZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	return f.host.General().GetZcopy(buf, region, key, offset, comp)
}
