package connections

import (
	"bytes"
	"errors"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
)

// leaveDescriptors takes all descriptors but a few, under a low limit.
func leaveDescriptors(t *testing.T, spare int) (release func()) {
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 256, Max: 256}))
	var taken []int
	for {
		fd, err := unix.FcntlInt(2, unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			require.ErrorIs(t, err, unix.EMFILE)
			break
		}
		taken = append(taken, fd)
	}
	give := func(fds []int) {
		for _, fd := range fds {
			require.NoError(t, unix.Close(fd))
		}
	}
	give(taken[:spare])
	return func() { give(taken[spare:]) }
}

// mostDescriptors is more than any step of connecting needs.
const mostDescriptors = 12

// bulkPing needs whatever a connection makes only once it is busy.
func bulkPing(c net.Conn) error {
	want, got := data(light(2*mib), 1), bytes.NewBuffer(nil)
	written := start(func() error { return write(c, want) })
	for buf := make([]byte, 64*kib); got.Len() < len(want); {
		n, err := c.Read(buf)
		if err != nil {
			return err
		}
		got.Write(buf[:n])
	}
	return errors.Join(<-written, same(want, got.Bytes()))
}

func TestADialerRunsShortOfDescriptors(t *testing.T) {
	on(t, onSocket|onSHM|onTCP, func(t *testing.T, b *bed) {
		s := b.echoProgram()(anyPort)
		refused := 0
		for spare := range mostDescriptors {
			established := b.dial(s.address)
			release := leaveDescriptors(t, spare)
			c, err := b.dialFunc()(patient(t), "tcp", s.address)
			if err == nil {
				require.NoError(t, finish(t, func() error { return bulkPing(c) }), "with %d to spare", spare)
				b.closeLater(c)
			} else {
				require.ErrorIs(t, err, syscall.EMFILE, "with %d to spare", spare)
				refused++
			}
			require.NoError(t, finish(t, func() error { return bulkPing(established) }), "with %d to spare", spare)
			release()
		}
		require.NotZero(t, refused)
		require.Less(t, refused, mostDescriptors)
	})
}

func TestAListenerRunsShortOfDescriptors(t *testing.T) {
	on(t, onSocket|onSHM|onTCP, func(t *testing.T, b *bed) {
		s := b.serverProgram(func(l net.Listener, link *testenv.Link) {
			go serve(l, echo)
			for spare := 0; link.Next(&spare); {
				release := leaveDescriptors(t, spare)
				link.Send("short")
				testenv.Receive[string](link)
				release()
			}
		})(anyPort)
		for spare := range mostDescriptors {
			established := b.dial(s.address)
			requirePing(t, established)
			s.Send(spare)
			testenv.Receive[string](s.Link)
			// A socket's dial waits in the kernel's backlog meanwhile.
			var c net.Conn
			dialed := start(func() (err error) {
				c, err = b.dialFunc()(patient(t), "tcp", s.address)
				return err
			})
			time.Sleep(50 * time.Millisecond)
			require.NoError(t, finish(t, func() error { return bulkPing(established) }), "with %d to spare", spare)
			s.Send("release")
			if err := within(t, patience, dialed); err != nil {
				require.ErrorContains(t, err, syscall.EMFILE.Error(), "with %d to spare", spare)
			} else {
				b.closeLater(c)
				requirePing(t, c)
			}
		}
	})
}

// requireRefusalNames connects and allocates until one of them is refused.
func requireRefusalNames(t *testing.T, b *bed, limit string, runShort func()) {
	s := b.echoProgram()(anyPort)
	conns := []net.Conn{b.dial(s.address)}
	runShort()
	var dialErr, allocateErr error
	for ctx := patient(t); allocateErr == nil; {
		var c net.Conn
		c, dialErr = b.dialFunc()(ctx, "tcp", s.address)
		if dialErr == nil {
			conns = append(conns, c)
		} else {
			require.ErrorContains(t, dialErr, limit)
		}
		_, allocateErr = conns[0].(*ucp.Conn).Allocate(mib, ucp.RemoteAll)
	}
	require.ErrorContains(t, allocateErr, limit)
	if c, err := b.dialFunc()(patient(t), "tcp", s.address); err == nil {
		conns = append(conns, c)
	} else {
		require.ErrorContains(t, err, limit)
	}
	for _, c := range conns {
		requirePing(t, c)
	}
	require.NoError(t, finish(t, func() error { return bulkPing(conns[0]) }))
}

func readNumber(t *testing.T, path string) int {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	n, err := strconv.Atoi(strings.Fields(string(text))[0])
	require.NoError(t, err)
	return n
}

func TestRunningShortOfMappingsIsAnError(t *testing.T) {
	on(t, onSHM|onTCP, func(t *testing.T, b *bed) {
		limit := readNumber(t, "/proc/sys/vm/max_map_count")
		if limit > 1<<20 {
			testenv.Missing(t, "vm.max_map_count to be at most 1048576, since %d are too many mappings to make", limit)
		}
		requireRefusalNames(t, b, "max_map_count", func() {
			maps, err := os.ReadFile("/proc/self/maps")
			require.NoError(t, err)
			// Pages whose protections alternate are a mapping each, and take no memory.
			page, pages := os.Getpagesize(), limit-bytes.Count(maps, []byte("\n"))-600
			region, err := unix.Mmap(-1, 0, pages*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
			require.NoError(t, err)
			for i := 0; i < pages; i += 2 {
				require.NoError(t, unix.Mprotect(region[i*page:][:page], unix.PROT_READ))
			}
		})
	})
}

func TestRunningShortOfAddressSpaceIsAnError(t *testing.T) {
	on(t, onSHM|onTCP, func(t *testing.T, b *bed) {
		requireRefusalNames(t, b, "RLIMIT_AS", func() {
			limit := uint64(readNumber(t, "/proc/self/statm")*os.Getpagesize() + 400*mib)
			require.NoError(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: limit, Max: limit}))
		})
	})
}
