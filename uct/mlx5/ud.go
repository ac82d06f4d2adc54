package mlx5

import (
	"errors"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/udproto"
	"github.com/gouct/gouct/uct/ud"
)

// UD is ud_mlx5: reliable datagrams, which reach any number of peers with one
// queue pair. The zero value is right.
type UD struct {
	Hardware
	ud.Config
}

// Name returns "ud_mlx5".
func (UD) Name() string { return "ud_mlx5" }

// Capabilities implements uct.Transport.
func (UD) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.Fabric}
}

// Open implements uct.Transport. An empty name never chooses the model.
func (t UD) Open(device string) (*uct.Domain, error) {
	d, err := t.newDomain(device)
	if err != nil {
		return nil, err
	}
	return udproto.NewDomain(t.Name(), d.info, udBackend{d}, t.Config)
}

type udBackend struct{ *domain }

func (b udBackend) OpenLink(role udproto.Role, waiter udproto.Waiter) (udproto.Link, error) {
	l := new(udLink)
	if err := l.open(b.domain, waiter, role.Sizes()); err != nil {
		return nil, errors.Join(err, l.queues.Close())
	}
	return l, nil
}

// A udRoute is an address vector, which each send carries in its entry.
type udRoute struct {
	link   *udLink
	vector mlx5hw.AddressVector
	qpn    uint32 // that vector names
	to     ibpath.Address
	source uint8 // the GID index in vector
}

func (l *udLink) Route(to ibpath.Address) (udproto.Route, error) {
	path, err := l.live.PathTo(to)
	if err != nil {
		return nil, err
	}
	r := &udRoute{link: l, to: to}
	return r, r.follow(path)
}

func (r *udRoute) follow(path ibpath.Path) error {
	vector, err := r.link.addressVector(path, r.to.Type)
	if err == nil {
		r.vector, r.qpn, r.source = vector, 0, path.SGIDIndex
	}
	return err
}

func (r *udRoute) Send(qpn uint32, packet []byte) bool {
	if qpn != r.qpn {
		r.qpn = qpn
		r.vector.SetTarget(qpn, udproto.QKey)
	}
	return r.link.post(&r.vector, packet)
}

// Refresh finds the next hop again only if our own GID has moved, since that may
// block for a second.
func (r *udRoute) Refresh() {
	if path, err := r.link.live.PathTo(r.to); err == nil && path.SGIDIndex != r.source {
		_ = r.follow(path) // the next Refresh tries again
	}
}

func (r *udRoute) Close() {}
