package ibv

// PD is a protection domain. A queue pair can use only the memory regions, address
// handles and shared receive queues that belong to the same domain.
type PD struct {
	obj    object
	driver pdDriver
}

// AllocPD makes a protection domain.
func (c *Context) AllocPD() (*PD, error) {
	pd := &PD{}
	return made(pd, c.create(&pd.obj, kindPD, nil, func() (err error) {
		pd.obj.handle, pd.driver, err = c.driver.allocPD()
		return err
	}))
}

func made[T any](v *T, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	return v, nil
}

// Context returns the domain's device.
func (pd *PD) Context() *Context { return pd.obj.ctx }

// Close releases the domain, which must have no open objects.
func (pd *PD) Close() error { return pd.obj.close() }

// AH is an address handle. It describes a remote port, so that UD queue pairs can send
// datagrams to it.
type AH struct {
	obj object
	pd  *PD
	av  addressVector
	mtu int
}

// CreateAH makes an address handle for a path from a [Port]'s PathTo. On RoCE
// it waits for the next hop's Ethernet address.
func (pd *PD) CreateAH(path Path) (*AH, error) {
	if err := checkPath(&path); err != nil {
		return nil, err
	}
	ah := &AH{pd: pd, mtu: path.MTU.Bytes()}
	return made(ah, pd.obj.ctx.create(&ah.obj, kindAH, []*object{&pd.obj}, func() (err error) {
		ah.obj.handle, ah.av, err = pd.driver.createAH(&path.Route)
		return explainRoute(err, &path.Route)
	}))
}

// MaxMessage returns the largest datagram that both ports can take.
func (ah *AH) MaxMessage() int { return ah.mtu }

// Close releases the handle. Sends that use it must have completed.
func (ah *AH) Close() error { return ah.obj.close() }
