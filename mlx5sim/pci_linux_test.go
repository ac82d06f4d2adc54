package mlx5sim_test

import (
	"encoding/binary"
	"io"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
)

// The guest tests show that real drivers work. These play a machine by hand, to
// show that wrong ones are caught.

var le = binary.LittleEndian

const (
	dmaMap, setIRQs, regionRead, regionWrite = 2, 8, 9, 10
	bar, configSpace                         = 0, 7

	// Where things lie in the machine's memory.
	commandsAt, inboxAt, eqAt, cqAt, sqAt, recordsAt, ramSize = 0x1000, 0x2000, 0x8000, 0x9000, 0xa000, 0xb000, 0x10000
)

type machine struct {
	t      *testing.T
	fabric *mlx5sim.Fabric
	conn   *net.UnixConn
	served chan error
	ram    []byte
}

func newMachine(t *testing.T) *machine {
	testenv.CheckLeaks(t)
	m := &machine{t: t, fabric: mlx5sim.NewFabric(mlx5sim.FabricConfig{}), served: make(chan error, 1)}
	function := must(m.fabric.NewPCIFunction(mlx5sim.Config{}))
	var ends [2]*net.UnixConn
	for i, fd := range must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		file := os.NewFile(uintptr(fd), "socket")
		ends[i] = must(net.FileConn(file)).(*net.UnixConn)
		require.NoError(t, file.Close())
	}
	m.conn = ends[0]
	go func() {
		m.served <- function.Serve(ends[1])
		close(m.served)
	}()

	memfd := must(unix.MemfdCreate("ram", unix.MFD_CLOEXEC))
	require.NoError(t, unix.Ftruncate(memfd, ramSize))
	m.ram = must(unix.Mmap(memfd, 0, ramSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	t.Cleanup(func() {
		assert.NoError(t, m.conn.Close())
		assert.NoError(t, <-m.served)
		assert.Zero(t, function.Objects())
		assert.Equal(t, []error{nil, nil, nil}, []error{ends[1].Close(), unix.Munmap(m.ram), unix.Close(memfd)})
	})
	_, errno := m.request(dmaMap, le.AppendUint64(make([]byte, 24), ramSize), memfd)
	require.Zero(t, errno)
	m.write(0x14, be.AppendUint32(nil, commandsAt))
	return m
}

func (m *machine) request(command uint16, body []byte, fds ...int) (reply []byte, errno unix.Errno) {
	header := make([]byte, 16)
	le.PutUint16(header[2:], command)
	le.PutUint32(header[4:], uint32(16+len(body)))
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := m.conn.WriteMsgUnix(append(header, body...), rights, nil)
	require.NoError(m.t, err)
	must(io.ReadFull(m.conn, header))
	reply = make([]byte, le.Uint32(header[4:])-16)
	must(io.ReadFull(m.conn, reply))
	return reply, unix.Errno(le.Uint32(header[12:]))
}

func access(region uint32, offset uint64, n int) []byte {
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(nil, offset), region), uint32(n))
}

func (m *machine) write(offset uint64, b []byte) {
	_, errno := m.request(regionWrite, append(access(bar, offset, len(b)), b...))
	require.Zero(m.t, errno)
}

// command runs one of at most 528 bytes, and returns the number in its answer.
func (m *machine) command(op, number uint32, in []byte) uint32 {
	mlx5ifc.MboxIn(in).Opcode().Set(op)
	mlx5ifc.MboxIn(in).Number().Set(number)
	slot := m.ram[commandsAt:][:64]
	be.PutUint32(slot[4:], uint32(len(in)))
	be.PutUint64(slot[8:], inboxAt)
	copy(m.ram[inboxAt:], in[copy(slot[16:32], in):])
	be.PutUint32(slot[56:], 16)
	slot[63] = 1
	m.write(0x18, be.AppendUint32(nil, 1))
	require.Zero(m.t, slot[63])
	require.Zero(m.t, mlx5ifc.MboxOut(slot[32:]).Status().Get(), mlx5ifc.OpNames[op])
	return mlx5ifc.MboxOut(slot[32:]).Number().Get()
}

// queues are a send queue that is ready, its CQ, and that one's EQ.
type queues struct{ uar, eq, cq, qp uint32 }

func (m *machine) makeQueues() (q queues) {
	onePage := func(size int, addr uint64) []byte { return be.AppendUint64(make([]byte, size), addr) }
	q.uar = m.command(mlx5ifc.OpAllocUAR, 0, make([]byte, 16))

	eq := mlx5ifc.CreateEQIn(onePage(mlx5ifc.CreateEQInSize, eqAt))
	eq.EQContextEntry().LogEQSize().Set(4)
	eq.EQContextEntry().UARPage().Set(q.uar)
	q.eq = m.command(mlx5ifc.OpCreateEQ, 0, eq)

	cq := mlx5ifc.CreateCQIn(onePage(mlx5ifc.CreateCQInSize, cqAt))
	cq.CQContext().LogCQSize().Set(4)
	cq.CQContext().UARPage().Set(q.uar)
	cq.CQContext().CEQNOrApuElement().Set(q.eq)
	cq.CQContext().DBRAddr().Set(recordsAt + 8)
	q.cq = m.command(mlx5ifc.OpCreateCQ, 0, cq)

	qp := mlx5ifc.CreateQPIn(onePage(mlx5ifc.CreateQPInSize, sqAt))
	qpc := qp.QPC()
	qpc.ST().Set(mlx5ifc.QPTypeRegUMR)
	qpc.RQType().Set(mlx5ifc.RQTypeZeroLenRQ)
	qpc.LogSQSize().Set(4)
	qpc.UARPage().Set(q.uar)
	qpc.CQNSnd().Set(q.cq)
	qpc.DBRAddr().Set(recordsAt)
	qpc.PrimaryAddressPath().VhcaPortNum().Set(1)
	q.qp = m.command(mlx5ifc.OpCreateQP, 0, qp)
	for _, op := range []uint32{mlx5ifc.OpRST2InitQP, mlx5ifc.OpInit2RTRQP, mlx5ifc.OpRTR2RTSQP} {
		m.command(op, q.qp, qp)
	}
	return q
}

// postNOP writes a signaled entry and the doorbell record, and returns the entry.
func (m *machine) postNOP(q queues, index uint32) []byte {
	entry := m.ram[sqAt+index*64:][:16]
	be.PutUint32(entry, index<<8)
	be.PutUint32(entry[4:], q.qp<<8|1)
	entry[11] = signaled
	be.PutUint32(m.ram[recordsAt+4:], index+1)
	return slices.Clone(entry)
}

func (q queues) register(offset uint64) uint64 { return uint64(q.uar)*4096 + offset }

func TestADoorbellOverPCIRunsItsEntryAndInterrupts(t *testing.T) {
	m := newMachine(t)
	id, _ := m.request(regionRead, access(configSpace, 0, 4))
	assert.Equal(t, []byte{0xb3, 0x15, 0x1b, 0x10}, id[16:])
	vector := must(unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK))
	defer func() { assert.NoError(t, unix.Close(vector)) }()
	m.request(setIRQs, must(binary.Append(nil, le, []uint32{20, 0x24, 2, 0, 1})), vector)

	q := m.makeQueues()
	m.write(q.register(0x40), be.AppendUint32(nil, q.eq<<24))
	m.write(q.register(0x20), be.AppendUint64(nil, uint64(q.cq)))
	first, _ := m.postNOP(q, 0), m.postNOP(q, 1)
	m.write(q.register(0x800), first[:8])

	assert.Equal(t, q.qp, be.Uint32(m.ram[cqAt+56:]))
	assert.Equal(t, make([]byte, 64), m.ram[cqAt+64:][:64], "the second entry was not rung")
	assert.Equal(t, q.cq, be.Uint32(m.ram[eqAt+56:]))
	assert.Equal(t, 8, must(unix.Read(vector, make([]byte, 8))))
	assert.NoError(t, m.fabric.Violations())
}

func TestWrongDoorbellsAreViolations(t *testing.T) {
	cases := map[string]func(m *machine, q queues, entry []byte){
		"has no send queue": func(m *machine, q queues, entry []byte) { m.write(q.register(4096+0x800), entry[:8]) },
		"has no CQ":         func(m *machine, q queues, _ []byte) { m.write(q.register(0x20), make([]byte, 8)) },
		"hits no register":  func(m *machine, q queues, entry []byte) { m.write(q.register(0x400), entry[:8]) },
		"out of order":      func(m *machine, q queues, entry []byte) { m.write(q.register(0x808), entry[8:]) },
		"before the doorbell record": func(m *machine, q queues, entry []byte) {
			clear(m.ram[recordsAt:])
			m.write(q.register(0x800), entry[:8])
		},
		"and the send entry in memory": func(m *machine, q queues, entry []byte) {
			m.write(q.register(0x900), entry[:8])
			m.write(q.register(0x908), make([]byte, 8))
		},
		"does not own": func(m *machine, _ queues, _ []byte) { m.write(0x18, be.AppendUint32(nil, 2)) },
	}
	for want, ring := range cases {
		t.Run(want, func(t *testing.T) {
			m := newMachine(t)
			q := m.makeQueues()
			ring(m, q, m.postNOP(q, 0))
			assert.ErrorContains(t, m.fabric.Violations(), want)
		})
	}
}

func TestBadRequestsFromAMachineAreRefused(t *testing.T) {
	m := newMachine(t)
	for _, c := range []struct {
		command uint16
		body    []byte
		want    unix.Errno
	}{
		{99, nil, unix.ENOTSUP},
		{regionRead, nil, unix.EINVAL},
		{regionRead, access(configSpace, 4095, 2), unix.EINVAL},
		{regionRead, access(3, 0, 4), unix.EINVAL},
		{regionWrite, access(bar, 0, 4), unix.EINVAL},
		{setIRQs, must(binary.Append(nil, le, []uint32{20, 0x24, 2, 15, 2})), unix.EINVAL},
	} {
		_, errno := m.request(c.command, c.body)
		assert.Equal(t, c.want, errno, "%+v", c)
	}
	must(m.conn.Write([]byte("GET / HTTP/1.1\r\n\r\n")))
	assert.ErrorContains(t, <-m.served, "a message of")
}
