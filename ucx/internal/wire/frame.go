package wire

// An ID says what a frame holds. Those below 32 are UCP's (ucp/core/ucp_types.h),
// and the rest the tcp transport's own (uct/tcp/tcp.h).
type ID uint8

// The frames. Frame.walk has their fields.
const (
	Wireup ID = 1

	Tag          ID = 2
	TagFirst     ID = 3
	TagMiddle    ID = 4
	TagSync      ID = 6
	TagSyncFirst ID = 7
	TagMatched   ID = 8

	ReadyToSend    ID = 9
	AckToSender    ID = 10
	ReadyToReceive ID = 11
	RendezvousData ID = 12
	AckToPut       ID = 16

	Stream ID = 15

	Put         ID = 17
	Get         ID = 18
	GetReply    ID = 19
	Atomic      ID = 20
	AtomicReply ID = 21
	Done        ID = 22 // answers a Put, or an Atomic that fetches nothing

	Active       ID = 23
	ActiveFirst  ID = 24
	ActiveMiddle ID = 25
	ActiveReply  ID = 26

	TCPEvent  ID = 32
	TCPPut    ID = 33 // its data follows the frame, outside the frame's length
	TCPPutAck ID = 34
	Keepalive ID = 35
)

// HeaderLen is the size of a frame's ID and length.
const HeaderLen = 5

// MaxFields is the most that a frame's fields take, besides data, a key and an
// active message's header.
const MaxFields = 48

// AppendHeader begins a frame whose payload has length bytes.
func AppendHeader(b []byte, id ID, length int) []byte {
	return le.AppendUint32(append(b, uint8(id)), uint32(length))
}

// ParseHeader decodes the first HeaderLen bytes of b.
func ParseHeader(b []byte) (id ID, length int) { return ID(b[0]), int(le.Uint32(b[1:])) }

// A Frame holds the fields of any frame. Endpoints and requests have 64-bit ids,
// and 0 means none.
type Frame struct {
	ID ID

	Endpoint uint64 // by the id that the frame's receiver gave it
	Request  uint64 // the asker's, in a question and in its answer
	Answer   uint64 // in ReadyToReceive: the request that the data is to name
	Message  uint64 // joins the fragments of a message

	Tag     uint64 // for an active message, see ActiveTag
	Address uint64
	Size    uint64
	Offset  uint64

	Serial   uint32 // of a TCPPut
	Memory   MemoryType
	Status   Status
	IsActive bool // a ReadyToSend announces an active message
	Width    uint8
	Op       uint8

	Data   []byte // for ReadyToSend and ReadyToReceive, the key
	Header []byte // an active message's
}

const wantsReply = 1 << 16

// ActiveTag packs what stands in a tag's place in an active message.
func ActiveTag(id uint16, reply bool, headerLen int) uint64 {
	tag := uint64(id) | uint64(headerLen)<<32
	if reply {
		tag |= wantsReply
	}
	return tag
}

// ActiveID returns the handler that an active message is for.
func (f *Frame) ActiveID() uint16 { return uint16(f.Tag) }

// walk passes the fields before the data to c, in order, and reports whether the
// ID is known. It is the one description of the formats, for both directions.
func (f *Frame) walk(c *coder) bool {
	switch f.ID {
	case Tag, Active, ActiveReply, ActiveFirst:
		c.words(&f.Tag)
	case TagFirst:
		c.words(&f.Tag, &f.Size, &f.Message)
	case TagMiddle:
		c.words(&f.Message, &f.Offset)
	case TagSync:
		c.words(&f.Tag, &f.Endpoint, &f.Request)
	case TagSyncFirst:
		c.words(&f.Tag, &f.Size, &f.Message, &f.Endpoint, &f.Request)
	case TagMatched:
		c.words(&f.Request)
		f.Status = Status(c.byte(uint8(f.Status)))
	case ReadyToSend:
		c.words(&f.Tag, &f.Endpoint, &f.Request, &f.Address, &f.Size)
		f.IsActive = c.byte(flagIf(f.IsActive, 1)) == 1
	case ReadyToReceive:
		c.words(&f.Request, &f.Answer, &f.Address, &f.Size, &f.Offset)
	case RendezvousData, GetReply:
		c.words(&f.Request, &f.Offset)
	case AckToSender, AckToPut:
		c.words(&f.Request)
		f.Status = Status(c.byte(uint8(f.Status)))
		c.words(&f.Size)
	case Stream, Done:
		c.words(&f.Endpoint)
	case Put:
		c.words(&f.Address, &f.Endpoint)
		f.Memory = MemoryType(c.half(uint32(f.Memory)))
	case Get:
		c.words(&f.Address, &f.Size, &f.Endpoint, &f.Request)
		f.Memory = MemoryType(c.half(uint32(f.Memory)))
	case Atomic:
		c.words(&f.Address, &f.Endpoint, &f.Request)
		f.Width, f.Op = c.byte(f.Width), c.byte(f.Op)
	case AtomicReply:
		c.words(&f.Request)
	case ActiveMiddle:
		c.words(&f.Offset)
	case TCPPut:
		c.words(&f.Address, &f.Size)
		f.Serial = c.half(f.Serial)
	case TCPPutAck:
		f.Serial = c.half(f.Serial)
	case Wireup, TCPEvent, Keepalive:
	default:
		return false
	}
	return true
}

// walkFooter is walk for the fields after the data and the header.
func (f *Frame) walkFooter(c *coder) {
	switch f.ID {
	case ActiveReply:
		c.words(&f.Endpoint)
	case ActiveFirst:
		c.words(&f.Message, &f.Endpoint, &f.Size)
	case ActiveMiddle:
		c.words(&f.Message, &f.Endpoint)
	}
}

var footerLen = [256]uint8{ActiveReply: 8, ActiveFirst: 24, ActiveMiddle: 16}

func (f *Frame) hasHeader() bool {
	return f.ID == Active || f.ID == ActiveReply || f.ID == ActiveFirst || f.IsActive
}

// Parse decodes a frame's payload into f, which then points into it.
func (f *Frame) Parse(id ID, payload []byte) error {
	*f = Frame{ID: id}
	c := coder{in: Reader{Rest: payload}}
	if !f.walk(&c) {
		return Malformed("a frame of unknown type %d", id)
	}
	footer := coder{in: c.in.Tail(int(footerLen[id]))}
	f.walkFooter(&footer)
	if f.hasHeader() {
		f.Header = c.in.Tail(int(f.Tag >> 32)).Rest
	}
	if c.in.Short {
		return Malformed("a frame of type %d is too short, at %d bytes", id, len(payload))
	}
	f.Data = c.in.Rest
	return nil
}

// AppendFront appends what goes before the frame's Data.
func (f *Frame) AppendFront(b []byte) []byte {
	c := coder{out: AppendHeader(b, f.ID, 0), encoding: true}
	f.walk(&c)
	length := len(c.out) - len(b) - HeaderLen + len(f.Header) + int(footerLen[f.ID])
	if f.ID != TCPPut {
		length += len(f.Data)
	}
	le.PutUint32(c.out[len(b)+1:], uint32(length))
	return c.out
}

// AppendBack appends what goes after the frame's Data.
func (f *Frame) AppendBack(b []byte) []byte {
	c := coder{out: append(b, f.Header...), encoding: true}
	f.walkFooter(&c)
	return c.out
}

// Append appends the whole frame.
func (f *Frame) Append(b []byte) []byte { return f.AppendBack(append(f.AppendFront(b), f.Data...)) }

// A coder either encodes the fields that it is shown or decodes into them.
type coder struct {
	encoding bool
	in       Reader
	out      []byte
}

func (c *coder) words(fields ...*uint64) {
	for _, field := range fields {
		if c.encoding {
			c.out = le.AppendUint64(c.out, *field)
		} else {
			*field = c.in.Uint64()
		}
	}
}

func (c *coder) half(value uint32) uint32 {
	if c.encoding {
		c.out = le.AppendUint32(c.out, value)
		return value
	}
	return c.in.Uint32()
}

func (c *coder) byte(value uint8) uint8 {
	if c.encoding {
		c.out = append(c.out, value)
		return value
	}
	return c.in.Uint8()
}

var fieldsLen = func() (lengths [256]uint8) {
	for id := range lengths {
		lengths[id] = uint8(len((&Frame{ID: ID(id)}).Append(nil)) - HeaderLen)
	}
	return lengths
}()

// FieldsLen is MaxFields for one kind of frame.
func FieldsLen(id ID) int { return int(fieldsLen[id]) }
