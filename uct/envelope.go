package uct

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/gouct/gouct/ucs"
)

// Addresses and keys travel in one envelope, little-endian:
//
//	version:1 kind:1 domain:8 (length:2 bytes)x3 crc32:4
//
// The three fields are the transport's name and two that depend on the kind.
// The checksum catches truncation and damage, not malice.
const (
	envelopeVersion = 1
	envelopeFixed   = 10
	checksumSize    = 4
)

type envelopeKind uint8

const (
	kindInterface envelopeKind = 'i' // the interface driver's address; nothing
	kindEndpoint  envelopeKind = 'e' // the interface driver's address; the endpoint driver's
	kindKey       envelopeKind = 'k' // size:8 access:1 skew:1; the domain driver's key
)

type envelope struct {
	kind          envelopeKind
	domain        uint64
	transport     string
	first, second []byte
}

func (d *Domain) seal(kind envelopeKind, first, second []byte) []byte {
	b := binary.LittleEndian.AppendUint64([]byte{envelopeVersion, byte(kind)}, d.id)
	for _, field := range [][]byte{[]byte(d.protocol), first, second} {
		b = append(binary.LittleEndian.AppendUint16(b, uint16(len(field))), field...)
	}
	return binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
}

// unseal parses b, which errors call what.
func unseal(what string, b []byte) (envelope, error) {
	bad := func(why string) (envelope, error) {
		return envelope{}, fmt.Errorf("%w: the %s of %d bytes %s", ucs.ErrInvalid, what, len(b), why)
	}
	if len(b) < envelopeFixed+checksumSize {
		return bad("is too short")
	}
	if b[0] != envelopeVersion {
		return bad(fmt.Sprintf("has version %d, not %d", b[0], envelopeVersion))
	}
	body, sum := b[:len(b)-checksumSize], b[len(b)-checksumSize:]
	if crc32.ChecksumIEEE(body) != binary.LittleEndian.Uint32(sum) {
		return bad("is cut short or damaged")
	}
	var fields [3][]byte
	rest := body[envelopeFixed:]
	for i := range fields {
		if len(rest) < 2 || len(rest)-2 < int(binary.LittleEndian.Uint16(rest)) {
			return bad("has a field that runs past its end")
		}
		end := 2 + int(binary.LittleEndian.Uint16(rest))
		fields[i], rest = bytes.Clone(rest[2:end]), rest[end:]
	}
	e := envelope{envelopeKind(b[1]), binary.LittleEndian.Uint64(b[2:]), string(fields[0]), fields[1], fields[2]}
	if len(rest) != 0 || e.domain == 0 {
		return bad("is malformed")
	}
	return e, nil
}
