package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A network is where the two processes of one run live. Each run has a new one, so
// that it inherits neither closed sockets nor what TCP has learned of the path.
// It is set up by system calls alone, and so needs no ip command.
type network struct {
	server, client *host
	serverAddress  string
	line           *delayLine
}

func newNetwork(isolate bool, roundTrip time.Duration, cpus []int) (n network, err error) {
	if roundTrip > 0 && !isolate {
		return n, errors.New("a delay line needs namespaces, which -isolate=false forbids")
	}
	n = network{server: newHost(), client: newHost(), serverAddress: "127.0.0.1"}
	defer func() {
		if err != nil {
			err = errors.Join(err, n.close())
		}
	}()
	if err := n.server.do(func() error { return enter(isolate, cpus) }); err != nil {
		return n, err
	}
	if roundTrip == 0 {
		n.client.close()
		n.client = n.server
		return n, nil
	}
	if err := n.client.do(func() error { return enter(isolate, cpus) }); err != nil {
		return n, err
	}
	server, client := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	n.serverAddress = server.String()
	n.line, err = newDelayLine(roundTrip/2, [2]*host{n.server, n.client}, [2]netip.Addr{server, client})
	return n, err
}

func (n network) close() error {
	n.server.close()
	if n.client != n.server {
		n.client.close()
	}
	if n.line == nil {
		return nil
	}
	return n.line.close()
}

// A host is a thread. The processes that it starts inherit its network namespace
// and its CPUs, and die with it.
type host struct{ work chan func() }

func newHost() *host {
	h := &host{make(chan func())}
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		for f := range h.work {
			f()
		}
	}()
	return h
}

func (h *host) do(f func() error) error {
	done := make(chan error)
	h.work <- func() { done <- f() }
	return <-done
}

func (h *host) close() { close(h.work) }

// enter confines this thread to the CPUs, and to a new network namespace.
func enter(isolate bool, cpus []int) error {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("run on CPUs %v: %w", cpus, err)
	}
	if !isolate {
		return nil
	}
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("make a network namespace", err)
	}
	// Where this is refused, a long run of dials slows down as closed sockets use up the ports.
	_ = os.WriteFile("/proc/sys/net/ipv4/tcp_max_tw_buckets", []byte("1024"), 0)
	return configure("lo", up)
}

// A change is an ioctl on an interface.
type change struct {
	request uint
	fill    func(*unix.Ifreq)
}

var up = change{unix.SIOCSIFFLAGS, func(r *unix.Ifreq) { r.SetUint16(unix.IFF_UP) }}

func configure(name string, changes ...change) (err error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer func() { err = errors.Join(err, unix.Close(fd)) }()
	return apply(fd, name, changes...)
}

func apply(fd int, name string, changes ...change) error {
	for _, c := range changes {
		request, err := unix.NewIfreq(name)
		if err != nil {
			return err
		}
		c.fill(request)
		if err := unix.IoctlIfreq(fd, c.request, request); err != nil {
			return fmt.Errorf("configure %s with ioctl %#x: %w", name, c.request, err)
		}
	}
	return nil
}
