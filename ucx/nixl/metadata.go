package nixl

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/gouct/gouct/ucx/internal/wire"
)

// NIXL's records are a fixed text and then fields, each a tag, a length, bytes and a
// bar (its src/utils/serdes). Tags are only compared: the order is fixed.
const recordStart = "nixlSerDes|"

var le = binary.LittleEndian

type recordWriter []byte

func (w *recordWriter) field(tag string, value []byte) {
	b := le.AppendUint64(append(*w, tag...), uint64(len(value)))
	*w = append(append(b, value...), '|')
}

func (w *recordWriter) text(tag, value string)  { w.field(tag, []byte(value)) }
func (w *recordWriter) count(tag string, n int) { w.field(tag, le.AppendUint64(nil, uint64(n))) }

// A recordReader is Short from its first mismatch on.
type recordReader struct{ wire.Reader }

func readRecord(b []byte) *recordReader {
	r := &recordReader{wire.Reader{Rest: b}}
	r.expect(recordStart)
	return r
}

func (r *recordReader) require(ok bool) {
	if !ok {
		r.Rest, r.Short = nil, true
	}
}

func (r *recordReader) expect(text string) { r.require(string(r.Bytes(len(text))) == text) }

func (r *recordReader) field(tag string) []byte {
	r.expect(tag)
	value := r.Bytes(int(r.Uint64()))
	r.expect("|")
	return value
}

// number reads a field of size bytes.
func (r *recordReader) number(tag string, size int) uint64 {
	var b [8]byte
	value := r.field(tag)
	r.require(len(value) == size)
	copy(b[:], value)
	return le.Uint64(b[:])
}

// A Kind is a type of memory.
type Kind uint32

// The kinds that NIXL's UCX back end registers.
const (
	DRAM Kind = iota // the host's
	VRAM             // a GPU's
)

// A Region is memory that an agent has registered.
type Region struct {
	Address uint64
	Len     int
	Kind    Kind
	Device  uint64 // the number that its agent gave, such as a GPU's
}

type region struct {
	Region
	key []byte
}

// metadata is what an agent tells others of itself (src/core/nixl_agent.cpp). NIXL's
// partial metadata may lack the address.
type metadata struct {
	name    string
	address []byte // of a UCX worker
	regions []region
}

const backend = "UCX"

func (md *metadata) bytes() []byte {
	w := recordWriter(recordStart)
	w.text("Agent", md.name)
	w.count("Conns", 1)
	w.text("t", backend)
	w.field("c", md.address)
	w.text("", "MemSection")
	var sections [][]region // NIXL refuses an empty one
	for _, kind := range []Kind{DRAM, VRAM} {
		var section []region
		for _, r := range md.regions {
			if r.Kind == kind {
				section = append(section, r)
			}
		}
		if section != nil {
			sections = append(sections, section)
		}
	}
	w.count("nixlSecElms", len(sections))
	for _, section := range sections {
		w.text("bknd", backend)
		w.text("nixlDList", "nixlSDList")
		w.field("t", le.AppendUint32(nil, uint32(section[0].Kind)))
		w.count("n", len(section))
		for _, r := range section {
			b := le.AppendUint64(le.AppendUint64(nil, r.Address), uint64(r.Len))
			w.field("", append(le.AppendUint64(b, r.Device), r.key...))
		}
	}
	return w
}

// parseMetadata keeps only what belongs to the UCX back end.
func parseMetadata(b []byte) (md metadata, err error) {
	r := readRecord(b)
	md.name = string(r.field("Agent"))
	for n := r.number("Conns", 8); n > 0 && !r.Short; n-- {
		if name, address := r.field("t"), r.field("c"); string(name) == backend {
			md.address = bytes.Clone(address)
		}
	}
	r.require(md.name != "" && string(r.field("")) == "MemSection")
	for n := r.number("nixlSecElms", 8); n > 0 && !r.Short; n-- {
		ours := string(r.field("bknd")) == backend
		r.require(string(r.field("nixlDList")) == "nixlSDList")
		kind := Kind(r.number("t", 4))
		for n := r.number("n", 8); n > 0 && !r.Short; n-- {
			d := wire.Reader{Rest: r.field("")}
			address, size, device := d.Uint64(), d.Uint64(), d.Uint64()
			if ours && kind <= VRAM {
				r.require(!d.Short && size <= min(math.MaxInt, math.MaxUint64-address))
				md.regions = append(md.regions, region{Region{address, int(size), kind, device}, bytes.Clone(d.Rest)})
			}
		}
	}
	if r.Short {
		return metadata{}, wire.Malformed("%d bytes are not the metadata of a NIXL agent", len(b))
	}
	return md, nil
}

func (n Notification) bytes() []byte {
	w := recordWriter(recordStart)
	w.text("name", n.From)
	w.field("msg", n.Message)
	return w
}

func parseNotification(b []byte) (Notification, error) {
	r := readRecord(b)
	n := Notification{string(r.field("name")), bytes.Clone(r.field("msg"))}
	if r.Short {
		return Notification{}, wire.Malformed("%d bytes are not a NIXL notification", len(b))
	}
	return n, nil
}
