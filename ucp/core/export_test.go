package core

import (
	"slices"

	"github.com/gouct/gouct/uct"
)

// BorrowedKeys returns the keys that the peer has sent along with its messages.
func (ep *Endpoint) BorrowedKeys() []*uct.RemoteKey {
	return slices.DeleteFunc(slices.Clone(ep.rendezvous.borrowed), func(key *uct.RemoteKey) bool { return key == nil })
}
