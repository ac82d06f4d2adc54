package xdp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	bpflink "github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/udproto"
)

// A program is the XDP program of a device, attached. It sends a data link's
// frames to that link's socket on their receive queue. Frames for sentries go to
// a ring buffer, so that they need no sockets and no share of the frame pool.
type program struct {
	sockets    *ebpf.Map // by queue*slots + slot
	toSentries *ebpf.Map
	sentries   *ringbuf.Reader
	attached   bpflink.Link
	native     bool
}

func (p *program) attach(n *netdev, s settings) (err error) {
	// A bond hands a native program on to its members, and the kernel then drops each
	// frame, because it did not arrive on the interface that its socket is bound to.
	if n.kind == "bond" && s.mode == ModeNative {
		return fmt.Errorf("AF_XDP works on a bond only in generic mode: leave Mode unset: %w", errors.ErrUnsupported)
	}
	p.sockets, err = ebpf.NewMap(&ebpf.MapSpec{Name: "gouct_sockets", Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: uint32(n.queues * s.slots)})
	if err != nil {
		return bpfError("create the socket map", err)
	}
	p.toSentries, err = ebpf.NewMap(&ebpf.MapSpec{Name: "gouct_sentries", Type: ebpf.RingBuf, MaxEntries: uint32(max(1<<16, os.Getpagesize()))})
	if err != nil {
		return bpfError("create the ring buffer", err)
	}
	p.sentries, err = ringbuf.NewReader(p.toSentries)
	if err != nil {
		return err
	}
	code, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "gouct_ud", Type: ebpf.XDP, AttachType: ebpf.AttachXDP, License: "BSD", Instructions: p.instructions(n, s.slots)})
	if err != nil {
		return bpfError("load the XDP program", err)
	}
	defer func() { _ = code.Close() }() // the attachment holds it

	// Unlike one made by netlink, this attachment ends with its descriptor.
	for _, mode := range attachModes(n, s.mode) {
		p.native = mode == bpflink.XDPDriverMode
		p.attached, err = bpflink.AttachXDP(bpflink.XDPOptions{Program: code, Interface: n.Index, Flags: mode})
		if err == nil {
			return nil
		}
		if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("%w (%w)", errHasProgram, err)
		}
	}
	return bpfError("attach the XDP program", err)
}

func attachModes(n *netdev, mode Mode) []bpflink.XDPAttachFlags {
	switch {
	case mode == ModeNative:
		return []bpflink.XDPAttachFlags{bpflink.XDPDriverMode}
	// veth's native mode only adds a queue to each frame's way, and turns off its
	// peer's segmentation offload.
	case mode == ModeGeneric || n.kind == "veth" || n.kind == "bond":
		return []bpflink.XDPAttachFlags{bpflink.XDPGenericMode}
	}
	return []bpflink.XDPAttachFlags{bpflink.XDPDriverMode, bpflink.XDPGenericMode}
}

var errHasProgram = fmt.Errorf("the interface is %w: it already has an XDP program, and can have only one; "+
	"stop the process that attached it, or remove it with `ip link set NAME xdp off`", ucs.ErrBusy)

func bpfError(step string, err error) error {
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%s: %w; this takes CAP_BPF and CAP_NET_ADMIN in the first user namespace, and before Linux 6.6 CAP_PERFMON", step, err)
	}
	return fmt.Errorf("%s, which needs Linux 5.18: %w", step, err)
}

// Registers that survive helper calls.
const (
	context = asm.R6
	frame   = asm.R7
	length  = asm.R8
)

const (
	actionDrop = 1
	actionPass = 2

	// Offsets in struct xdp_md.
	contextData    = 0
	contextDataEnd = 4
	contextQueue   = 16

	maxSentryFrame = (maxHeaders + udproto.MaxSentryPacket + icrcSize + 7) &^ 7
)

func (p *program) instructions(n *netdev, slots int) asm.Instructions {
	code := append(recognize(n),
		asm.LoadMem(asm.R2, frame, int16(n.family.udpAt()+qpnAt+3), asm.Byte),
		asm.JGE.Imm(asm.R2, int32(2*slots), "pass"),
		asm.JSet.Imm(asm.R2, int32(udproto.RoleSentry), "sentry"),

		asm.RSh.Imm(asm.R2, 1),
		asm.LoadMem(asm.R3, context, contextQueue, asm.Word),
		asm.Mul.Imm(asm.R3, int32(slots)),
		asm.Add.Reg(asm.R2, asm.R3),
		asm.LoadMapPtr(asm.R1, p.sockets.FD()),
		asm.Mov.Imm(asm.R3, actionDrop), // if there is no socket
		asm.FnRedirectMap.Call(),
		asm.Return(),

		asm.Mov.Reg(asm.R1, context).WithSymbol("sentry"),
		asm.FnXdpGetBuffLen.Call(),
		asm.Mov.Reg(length, asm.R0),
		asm.JLT.Imm(length, 1, "drop"),
		asm.JGT.Imm(length, maxSentryFrame, "drop"),
		asm.Mov.Imm(asm.R2, 0),
	)
	for at := int16(-maxSentryFrame); at < 0; at += 8 {
		code = append(code, asm.StoreMem(asm.RFP, at, asm.R2, asm.DWord))
	}
	return append(code,
		asm.Mov.Reg(asm.R1, context),
		asm.Mov.Reg(asm.R3, asm.RFP),
		asm.Add.Imm(asm.R3, -maxSentryFrame),
		asm.Mov.Reg(asm.R4, length),
		asm.FnXdpLoadBytes.Call(),
		asm.LoadMapPtr(asm.R1, p.toSentries.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP),
		asm.Add.Imm(asm.R2, -maxSentryFrame),
		asm.Mov.Reg(asm.R3, length),
		asm.Mov.Imm(asm.R4, 0),
		asm.FnRingbufOutput.Call(),

		asm.Mov.Imm(asm.R0, actionDrop).WithSymbol("drop"),
		asm.Return(),
		asm.Mov.Imm(asm.R0, actionPass).WithSymbol("pass"),
		asm.Return(),
	)
}

// recognize returns code that jumps to "pass" unless the frame is a datagram to
// the device's address, with our queue key and a queue pair in our range.
func recognize(n *netdev) asm.Instructions {
	code := asm.Instructions{
		asm.Mov.Reg(context, asm.R1),
		asm.LoadMem(frame, context, contextData, asm.Word),
		asm.LoadMem(asm.R3, context, contextDataEnd, asm.Word),
		asm.Mov.Reg(asm.R2, frame),
		asm.Add.Imm(asm.R2, int32(n.family.packetAt())),
		asm.JGT.Reg(asm.R2, asm.R3, "pass"),
	}
	// The frame must agree with one that the device would send to itself.
	want := newTemplate(mac{}, n.ip, 0, ibpath.Route{DGID: n.local.Address.GID}).headers
	udp := n.family.udpAt()
	be.PutUint32(want[udp+qpnAt:], firstQPN)
	same := func(at int, size asm.Size) {
		var word [4]byte
		copy(word[:size.Sizeof()], want[at:])
		code = append(code,
			asm.LoadMem(asm.R2, frame, int16(at), size),
			asm.JNE.Imm32(asm.R2, int32(binary.LittleEndian.Uint32(word[:])), "pass"))
	}
	same(etherTypeAt, asm.Half)
	if n.family == ipv4 {
		same(etherSize, asm.Byte)   // no options
		same(etherSize+9, asm.Byte) // UDP
		code = append(code,
			asm.LoadMem(asm.R2, frame, etherSize+6, asm.Half),
			asm.JSet.Imm(asm.R2, 0xff3f, "pass")) // a fragment
	} else {
		same(etherSize+6, asm.Byte) // UDP, with no extension header
	}
	for at := udp - n.ip.BitLen()/8; at < udp; at += 4 {
		same(at, asm.Word) // the destination ends the IP header
	}
	code = append(code,
		asm.LoadMem(asm.R2, frame, int16(udp+portAt), asm.Half),
		asm.HostTo(asm.BE, asm.R2, asm.Half),
		asm.JEq.Imm(asm.R2, ownPort, "port"),
		asm.JNE.Imm(asm.R2, rocePort, "pass"),
		asm.Mov.Imm(asm.R2, 0).WithSymbol("port"))
	same(udp+opcodeAt, asm.Byte)
	same(udp+qpnAt+1, asm.Byte)
	same(udp+qpnAt+2, asm.Byte)
	same(udp+qkeyAt, asm.Word)
	return code
}

// close may follow a failed attach.
func (p *program) close() error {
	var errs []error
	if p.attached != nil {
		errs = append(errs, p.attached.Close())
	}
	if p.sentries != nil {
		errs = append(errs, p.sentries.Close())
	}
	return errors.Join(append(errs, p.toSentries.Close(), p.sockets.Close())...)
}
