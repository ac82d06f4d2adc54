package mlx5sim

// cqe is a completion entry of 128 bytes. A queue of 64-byte entries takes its
// second half, to which all offsets refer.
type cqe [2 * cqeSize]byte

const cqeSize = 64

// The kinds of completion entry.
const (
	cqeRequest      = 0
	cqeWriteImm     = 1
	cqeSend         = 2
	cqeSendImm      = 3
	cqeSendInv      = 4
	cqeResized      = 5
	cqeNoPacket     = 6
	cqeRequestError = 13
	cqeReceiveError = 14
)

// The flags in an entry's last byte, below its kind.
const (
	cqeOwner       = 1 << 0
	cqeSolicited   = 1 << 1
	cqeScattered32 = 1 << 2
	cqeScattered64 = 1 << 3
)

// syndrome is the outcome of a request, as a completion entry reports it.
type syndrome uint8

const (
	success            syndrome = 0x00
	errLocalLength     syndrome = 0x01
	errLocalOperation  syndrome = 0x02
	errLocalProtection syndrome = 0x04
	errFlushed         syndrome = 0x05
	errBind            syndrome = 0x06
	errInvalidRequest  syndrome = 0x12
	errRemoteAccess    syndrome = 0x13
	errRemoteOperation syndrome = 0x14
	errRetryExceeded   syndrome = 0x15
	errRNRExceeded     syndrome = 0x16
)

func (e *cqe) body() []byte { return e[cqeSize:] }

func (e *cqe) setHeader(kind byte, qpn, userIndex uint32, counter uint16) {
	b := e.body()
	be.PutUint32(b[32:], userIndex)
	be.PutUint32(b[56:], qpn)
	be.PutUint16(b[60:], counter)
	b[63] |= kind << 4
}

func (e *cqe) setImmediate(imm uint32) { be.PutUint32(e.body()[36:], imm) }
func (e *cqe) setByteCount(n int)      { be.PutUint32(e.body()[44:], uint32(n)) }
func (e *cqe) setTimestamp(ns uint64)  { be.PutUint64(e.body()[48:], ns) }
func (e *cqe) setSyndrome(s syndrome)  { e.body()[55] = byte(s) }
func (e *cqe) setOpcode(op opcode)     { e.body()[56] = byte(op) }
func (e *cqe) setFlag(flag byte)       { e.body()[63] |= flag }
func (e *cqe) has(flags byte) bool     { return e.body()[63]&flags != 0 }
func (e *cqe) isError() bool           { return e.body()[63]>>4 >= cqeRequestError }

// setSource records a message's sender. network is the service level on
// InfiniBand and the kind of header on RoCE.
func (e *cqe) setSource(lid uint16, qpn uint32, network uint8, hasGRH bool) {
	if hasGRH {
		qpn |= 1 << 28
	}
	be.PutUint16(e.body()[22:], lid)
	be.PutUint32(e.body()[24:], uint32(network)<<24|qpn)
}

// setStride says where a packet of a multi-packet queue lies.
func (e *cqe) setStride(index uint16, flagsAndLength int) {
	be.PutUint16(e.body()[20:], index)
	e.setByteCount(flagsAndLength)
}

// setTagEvent marks an entry of a tag-matching queue.
func (e *cqe) setTagEvent(what tagEvent, index uint16) {
	const appTagMatching = 1
	b := e.body()
	b[40], b[41] = appTagMatching, byte(what)
	be.PutUint16(b[42:], index)
}

// scatter puts data in the entry itself if it is within limit, and reports
// whether it did. Up to 32 bytes overwrite the sender's address.
func (e *cqe) scatter(data *iovec, limit int) bool {
	if data.size == 0 || data.size > limit {
		return false
	}
	if data.size <= 32 {
		data.read(e.body()[:32])
		e.setFlag(cqeScattered32)
	} else {
		e.scatter64(data)
	}
	return true
}

func (e *cqe) scatter64(data *iovec) {
	data.read(e[:cqeSize])
	e.setFlag(cqeScattered64)
}
