//go:build !linux

package ring

import (
	"errors"

	"github.com/gouct/gouct/ucp/internal/link"
)

// Other systems have no such link, and so refuse every attempt to make one.
type (
	Node struct{}
	Dial struct{}
	Link struct{ link.Link }
)

func NewNode(Config) *Node                                    { return nil }
func (*Node) Dial(string) *Dial                               { return nil }
func (*Node) Accept([]byte, link.Conversation) (*Link, error) { return nil, errors.ErrUnsupported }
func (*Node) Close() error                                    { return nil }
func (*Dial) Hint() []byte                                    { return nil }
func (*Dial) Reuse() (*Link, error)                           { return nil, errors.ErrUnsupported }
func (*Dial) Connect(link.Conversation) (*Link, error)        { return nil, errors.ErrUnsupported }
func (*Dial) Close()                                          {}
