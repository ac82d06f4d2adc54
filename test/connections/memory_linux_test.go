package connections

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

func TestAClosedKeyFailsOnlyItsCall(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		c, server := b.ucpPair()
		go echo(server)
		living := open(t, c, share(t, server, allocate(t, server, 64*kib, 1)))
		for name, access := range accesses {
			for _, size := range []int{64, 256 * kib} {
				memory := allocate(t, server, size, 2)
				stale := open(t, c, share(t, server, memory))
				requireBytes(t, stale, data(size, 2))
				require.NoError(t, memory.Close())
				bystander := start(func() error { return ping(c) })
				require.ErrorIs(t, finish(t, func() error { return access(patient(t), stale) }), ucs.ErrRemoteAccess, name)
				require.NoError(t, within(t, patience, bystander), name)
				requireBytes(t, living, data(64*kib, 1))
			}
		}
	})
}

func TestAClosedKeyNeverOpensLaterMemory(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		const size = 4 * kib
		l := b.listen(anyPort)
		connect := func() (client, server *ucp.Conn) {
			c, s := b.connect(l)
			return c.(*ucp.Conn), s.(*ucp.Conn)
		}
		a, serverOfA := connect()
		other, serverOfOther := connect()
		first := allocate(t, serverOfA, size, 0)
		key := share(t, serverOfA, first)
		stale := open(t, a, key)
		requireBytes(t, stale, data(size, 0))
		require.NoError(t, first.Close())

		// A device's keys have eight bits that vary, so they come round after 256.
		rounds := light(scaled(300, 5000))
		if b.kind == onSoftRoCE {
			rounds = scaled(10, 300)
		}
		for round := 1; round <= rounds; round++ {
			memory, ctx := allocate(t, serverOfOther, size, round), patient(t)
			remote := open(t, other, share(t, serverOfOther, memory))
			for name, access := range accesses {
				require.ErrorIs(t, access(ctx, stale), ucs.ErrRemoteAccess, "%s in round %d", name, round)
			}
			if again, err := a.Open(ctx, key); err == nil {
				require.ErrorIs(t, accesses["Get"](ctx, again), ucs.ErrRemoteAccess)
				require.NoError(t, again.Close())
			}
			require.NoError(t, a.Err(), "a broken connection would refuse any key")
			requireBytes(t, remote, data(size, round))
			require.NoError(t, errors.Join(remote.Close(), memory.Close()))
		}
	})
}

// tap relays one connection, and records what its dialer sends.
func tap(t *testing.T, address string, record io.Writer) string {
	l, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	go serve(l, func(in net.Conn) {
		if out, err := net.Dial("tcp", address); err == nil {
			go func() { _, _ = io.Copy(in, out) }() // the two ends see a failure
			_, _ = io.Copy(io.MultiWriter(record, out), in)
		}
	})
	return l.Addr().String()
}

func TestALongMessageDoesNotCarryTheKeyToItsMemory(t *testing.T) {
	on(t, onTCP, func(t *testing.T, b *bed) {
		l, wire, ctx := b.listen(anyPort), new(logbook), patient(t)
		sender := b.dial(tap(t, l.Addr().String(), wire)).(*ucp.Conn)
		c := b.accept(l).(*ucp.Conn)
		var memories [2]*ucp.Memory
		for i := range memories {
			memory, err := sender.Allocate(4*mib, ucp.RemoteRead)
			require.NoError(t, err)
			memories[i] = memory
		}
		message := fill(memories[0].Bytes()[mib:][:2*mib], 1)
		sent := start(func() error { return sender.Send(ctx, 1, message) })
		require.NoError(t, errors.Join(receive(ctx, c, 1, message), within(t, patience, sent)))
		captured := []byte(wire.String())
		require.Greater(t, len(captured), len(message))

		// A key's secret is the part in which it differs from another key. A word with only one
		// such byte could match what the handshake says of the process by chance.
		key, otherKey, secrets := share(t, sender, memories[0]), share(t, sender, memories[1]), 0
		for i := 0; i+8 <= len(key); i++ {
			word, differing := key[i:i+8], 0
			for j := range word {
				if word[j] != otherKey[i+j] {
					differing++
				}
			}
			if differing >= 5 {
				secrets++
				require.False(t, bytes.Contains(captured, word), "bytes %d to %d of the key were sent", i, i+8)
			}
		}
		require.NotZero(t, secrets)
	})
}

func TestALongMessageFromMemoryWaitsForItsReceiver(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		sender, c := b.ucpPair()
		memory, err := sender.Allocate(4*mib, ucp.RemoteRead)
		require.NoError(t, err)
		ctx := patient(t)
		sent := start(func() error {
			defer clear(memory.Bytes())
			return sender.Send(ctx, 1, fill(memory.Bytes()[mib+1:][:2*mib], 1))
		})
		time.Sleep(scaled(500*time.Millisecond, 30*time.Second))
		require.NoError(t, errors.Join(receive(ctx, c, 1, data(2*mib, 1)), within(t, patience, sent), memory.Close()))
	})
}

func TestClosedMemoryFaults(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		_, server := b.ucpPair()
		for _, size := range []int{100, 64 * kib, 2 * mib} {
			closed := allocate(t, server, size, 0)
			stale := closed.Bytes()
			require.NoError(t, closed.Close())
			for round := range scaled(5, 300) {
				later := allocate(t, server, size, round)
				require.Panics(t, func() { stale[0], stale[size-1] = 0, 0 })
				require.NoError(t, errors.Join(same(data(size, round), later.Bytes()), later.Close()))
			}
		}
	})
}

func TestAccessEndsWhenCloseReturns(t *testing.T) {
	on(t, acrossProcesses, func(t *testing.T, b *bed) {
		const size = 4 * kib
		peer := testenv.NewProgram(t, func(link *testenv.Link) {
			for address := ""; link.Next(&address); {
				remote := open(t, b.dial(address).(*ucp.Conn), testenv.Receive[[]byte](link))
				require.NoError(t, accesses["WriteAt"](patient(t), remote))
				link.Send("ready")
				name := testenv.Receive[string](link)
				link.Send(accesses[name](patient(t), remote) != nil)
			}
		}).Start()
		l := b.listen(anyPort)
		rounds := scaled(21, 210)
		if b.kind == onSoftRoCE {
			rounds /= 7
		}
		for round := range rounds {
			peer.Send(l.Addr().String())
			c := b.accept(l).(*ucp.Conn)
			memory, name := allocate(t, c, size, 0), []string{"WriteAt", "FetchAdd", "Get"}[round%3]
			peer.Send(share(t, c, memory))
			testenv.Receive[string](peer.Link)
			require.NoError(t, same(make([]byte, size), memory.Bytes()))
			peer.Stop()
			require.NoError(t, atOnce(t, c.Close))
			fill(memory.Bytes(), round)
			peer.Send(name)
			peer.Resume()
			require.True(t, testenv.Receive[bool](peer.Link), "%s succeeded in round %d", name, round)
			require.NoError(t, errors.Join(same(data(size, round), memory.Bytes()), memory.Close()))
		}
	})
}

// mapFile maps a new file that holds data(size, 1).
func mapFile(t *testing.T, size, protection int) (*os.File, []byte) {
	path := filepath.Join(t.TempDir(), "mapped")
	require.NoError(t, os.WriteFile(path, data(size, 1), 0o600))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	mapped, err := unix.Mmap(int(file.Fd()), 0, size, protection, unix.MAP_SHARED)
	require.NoError(t, err)
	return file, mapped
}

// A device pins what it registers, so only transports that a CPU serves can lose pages.
func TestAccessToATruncatedFileFails(t *testing.T) {
	on(t, onSHM|onTCP, func(t *testing.T, b *bed) {
		c, server := b.ucpPair()
		go echo(server)
		for name, access := range accesses {
			for _, size := range []int{64, mib} {
				file, mapped := mapFile(t, size, unix.PROT_READ|unix.PROT_WRITE)
				memory, err := server.Register(mapped, ucp.RemoteAll)
				require.NoError(t, err)
				remote := open(t, c, share(t, server, memory))
				requireBytes(t, remote, data(size, 1))
				require.NoError(t, file.Truncate(0))
				require.ErrorIs(t, finish(t, func() error { return access(patient(t), remote) }), ucs.ErrRemoteAccess, "%s of %d", name, size)
				requirePing(t, c)
			}
		}
	})
}

func TestReadOnlyMemoryIsNotWritten(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		c, server := b.ucpPair()
		go echo(server)
		_, mapped := mapFile(t, 64*kib, unix.PROT_READ)
		_, err := server.Register(mapped, ucp.RemoteAll)
		require.Error(t, err, "Register can see that the mapping is read-only")

		memory, err := server.Register(mapped, ucp.RemoteRead|ucp.ReadOnly)
		require.NoError(t, err)
		remote := open(t, c, share(t, server, memory))
		require.Error(t, accesses["WriteAt"](patient(t), remote))
		require.Error(t, accesses["FetchAdd"](patient(t), remote))
		requireBytes(t, remote, data(64*kib, 1))
		requirePing(t, c)
	})
}

func TestRegistrationsMayOverlap(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		c, server := b.ucpPair()
		buf, ctx := data(mib, 1), patient(t)
		views := [][]byte{buf, buf, buf[100_001:][:300_000], buf[:kib]}
		var memories []*ucp.Memory
		var remotes []*ucp.Remote
		for _, view := range views {
			memory, err := server.Register(view, ucp.RemoteAll)
			require.NoError(t, err)
			memories, remotes = append(memories, memory), append(remotes, open(t, c, share(t, server, memory)))
		}
		for closed, memory := range memories {
			_, err := remotes[closed].WriteAt(data(kib, closed), 0)
			require.NoError(t, errors.Join(err, same(data(kib, closed), views[closed][:kib])))
			for i := closed; i < len(views); i++ {
				requireBytes(t, remotes[i], views[i])
				sent := start(func() error { return server.Send(ctx, 1, views[i]) })
				require.NoError(t, errors.Join(receive(ctx, c, 1, views[i]), within(t, patience, sent)))
			}
			require.NoError(t, memory.Close())
		}
	})
}

func cpuTime(t *testing.T) time.Duration {
	var now unix.Timespec
	require.NoError(t, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now))
	return time.Duration(now.Nano())
}

func TestClosingMemoriesTakesLinearTime(t *testing.T) {
	on(t, onSHM|onTCP, func(t *testing.T, b *bed) {
		_, server := b.ucpPair()
		closeAll := func(count int) time.Duration {
			buf, memories := make([]byte, 64*count), make([]*ucp.Memory, count)
			for i := range memories {
				memory, err := server.Register(buf[64*i:][:64], ucp.RemoteAll)
				require.NoError(t, err)
				_, err = server.Share(t.Context(), memory)
				require.NoError(t, err)
				memories[i] = memory
			}
			began := cpuTime(t)
			for _, memory := range memories {
				if err := memory.Close(); err != nil {
					t.Fatal(err)
				}
			}
			return cpuTime(t) - began
		}
		count, few := light(scaled(2000, 10_000)), time.Hour
		eventually(t, func() error {
			// Ten times as many would take a hundred times as long if it were quadratic.
			few = min(few, closeAll(count), closeAll(count), closeAll(count))
			many := closeAll(10 * count)
			return unless(many < 30*few, "closing %d took %v of CPU, and ten times as many %v", count, few, many)
		})
	})
}
