package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"
)

// The runner re-executes itself in mount and network namespaces of its own, and
// there makes three more: one with only loopback, and two that a veth pair
// joins. All vanish with it, however it ends.
const (
	localSpace  = "local"
	serverSpace = "server"
	clientSpace = "client"
	localServer = "127.0.0.2"
	vethName    = "veth"
	vethServer  = "192.0.2.1"
	vethClient  = "192.0.2.2"
)

func setUpLoopback() error {
	if err := syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""); err != nil {
		return os.NewSyscallError("make the mounts private", err)
	}
	// ip keeps its namespaces in /run.
	if err := syscall.Mount("tmpfs", "/run", "tmpfs", 0, ""); err != nil {
		return os.NewSyscallError("mount /run", err)
	}
	if err := addSpace(localSpace); err != nil {
		return err
	}
	// Each test of ucx_perftest otherwise waits 40 to 80 ms for delayed
	// acknowledgements on its control connection. Data goes by 127.0.0.1.
	return ip("-n " + localSpace + " route add local " + localServer + " dev lo src " + localServer + " quickack 1 table local")
}

// needVeth makes the pair on first use.
var needVeth = sync.OnceValue(setUpVeth)

func setUpVeth() error {
	if err := errors.Join(addSpace(serverSpace), addSpace(clientSpace)); err != nil {
		return err
	}
	err := ip(
		"-n "+serverSpace+" link add name "+vethName+" type veth peer name "+vethName+" netns "+clientSpace,
		"-n "+serverSpace+" address add "+vethServer+"/24 dev "+vethName,
		"-n "+clientSpace+" address add "+vethClient+"/24 dev "+vethName,
		"-n "+serverSpace+" link set dev "+vethName+" up",
		"-n "+clientSpace+" link set dev "+vethName+" up")
	if err != nil {
		return err
	}
	return errors.Join(awaitCarrier(serverSpace), awaitCarrier(clientSpace))
}

// awaitCarrier waits out the second that the kernel may take to mark a link as
// running. Until then UCX does not list it.
func awaitCarrier(space string) error {
	for range 100 {
		if out, _ := exec.Command("ip", "-n", space, "link", "show", "dev", vethName).Output(); strings.Contains(string(out), "state UP") {
			return nil
		}
		time.Sleep(50 * time.Millisecond)
	}
	return errors.New("the veth pair did not come up")
}

func addSpace(name string) error { return ip("netns add "+name, "-n "+name+" link set dev lo up") }

func ip(commands ...string) error {
	for _, command := range commands {
		if out, err := exec.Command("ip", strings.Fields(command)...).CombinedOutput(); err != nil {
			return fmt.Errorf("ip %s: %w: %s", command, err, out)
		}
	}
	return nil
}
