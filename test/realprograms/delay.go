package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A delayLine carries IP packets between two hosts' TUN devices, and holds each
// for a fixed time. TCP runs from end to end through it, and sees the whole round
// trip. It stands in for netem, which many kernels lack.
type delayLine struct {
	ends    []*os.File
	pumping sync.WaitGroup
}

const (
	tunName = "delay0"
	// tunMTU is as large as the packets that a card's segmentation offload takes, so
	// that the line is not what limits a stream.
	tunMTU = 65000
	// linePackets is more than TCP's largest window fills, so that none is dropped.
	linePackets = 4096
)

func newDelayLine(delay time.Duration, hosts [2]*host, addresses [2]netip.Addr) (*delayLine, error) {
	l := new(delayLine)
	for i, h := range hosts {
		if err := h.do(func() error { return l.addEnd(addresses[i], addresses[1-i]) }); err != nil {
			return nil, errors.Join(err, l.close())
		}
	}
	l.carry(l.ends[0], l.ends[1], delay)
	l.carry(l.ends[1], l.ends[0], delay)
	return l, nil
}

func (l *delayLine) addEnd(local, peer netip.Addr) error {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("the delay line needs /dev/net/tun: %w", err)
	}
	err = apply(fd, tunName, change{unix.TUNSETIFF, func(r *unix.Ifreq) { r.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI) }})
	l.ends = append(l.ends, os.NewFile(uintptr(fd), tunName)) // only now can it be polled
	if err != nil {
		return err
	}
	address := func(request uint, a netip.Addr) change {
		return change{request, func(r *unix.Ifreq) { _ = r.SetInet4Addr(a.AsSlice()) }} // fails only on IPv6
	}
	return configure(tunName, address(unix.SIOCSIFADDR, local), address(unix.SIOCSIFDSTADDR, peer),
		change{unix.SIOCSIFMTU, func(r *unix.Ifreq) { r.SetUint32(tunMTU) }},
		change{unix.SIOCSIFTXQLEN, func(r *unix.Ifreq) { r.SetUint32(linePackets) }}, up)
}

func (l *delayLine) carry(from, to *os.File, delay time.Duration) {
	type packet struct {
		data []byte
		due  time.Duration
	}
	held, spare := make(chan packet, linePackets), make(chan []byte, linePackets+2)
	l.pumping.Go(func() {
		defer close(held)
		for {
			var buf []byte
			select {
			case buf = <-spare:
			default:
				buf = make([]byte, tunMTU)
			}
			n, err := from.Read(buf[:tunMTU])
			if err != nil {
				return // closed
			}
			held <- packet{buf[:n], now() + delay}
		}
	})
	l.pumping.Go(func() {
		for p := range held {
			time.Sleep(p.due - now())
			_, _ = to.Write(p.data) // a network may lose a packet
			spare <- p.data
		}
	})
}

func (l *delayLine) close() (err error) {
	for _, end := range l.ends {
		err = errors.Join(err, end.Close())
	}
	l.pumping.Wait()
	return err
}
