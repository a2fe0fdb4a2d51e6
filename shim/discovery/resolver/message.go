package resolver

import (
	"encoding/binary"
	"errors"
	"strings"
)

// The wire format is that of RFC 1035, with the OPT record of RFC 6891. A query
// is only a question and an answer only a few kinds of record, and writing them in
// place is what lets a cached answer go out with next to no garbage.
const (
	headerSize = 12
	maxName    = 255
	maxLabel   = 63
	optSize    = 11

	minUDPSize = 512
	maxUDPSize = 65507
	maxTCPSize = 65535
	// maxQuerySize is the largest datagram that is read whole, from clients or servers.
	maxQuerySize = 4096

	// A name that starts with these bits is the offset of an earlier one.
	pointer    = 0xc000
	maxPointer = 0x3fff

	flagResponse           = 1 << 15
	maskOpcode             = 0xf << 11
	flagAuthoritative      = 1 << 10
	flagTruncated          = 1 << 9
	flagRecursionDesired   = 1 << 8
	flagRecursionAvailable = 1 << 7
	maskRcode              = 0xf

	classINET = 1
	classANY  = 255
)

const (
	typeA    = 1
	typeSOA  = 6
	typeAAAA = 28
	typeSRV  = 33
	typeOPT  = 41
	typeANY  = 255
)

const (
	rcodeSuccess        = 0
	rcodeFormatError    = 1
	rcodeServerFailure  = 2
	rcodeNameError      = 3
	rcodeNotImplemented = 4
	rcodeRefused        = 5
	rcodeBadVersion     = 16
)

// A section is known by the offset of its count in the header.
type section int

const (
	questions   section = 4
	answers     section = 6
	authorities section = 8
	additionals section = 10
)

func (s section) count(message []byte) int { return int(uint16At(message, int(s))) }

func uint16At(b []byte, offset int) uint16 { return binary.BigEndian.Uint16(b[offset:]) }

func flagsOf(message []byte) uint16 { return uint16At(message, 2) }

var errMalformed = errors.New("malformed message")

// isQuery reports whether a packet deserves any reply. Replying to replies makes loops.
func isQuery(packet []byte) bool {
	return len(packet) >= headerSize && flagsOf(packet)&flagResponse == 0
}

type query struct {
	packet []byte
	// question is the name, type and class as they were sent.
	question []byte
	// name is in wire format and lower case.
	name         string
	qtype, class uint16
	edns         bool
	ednsVersion  byte
	tcp          bool
	// limit is the size of the largest reply that the client takes.
	limit int
	// awaits has a service if the reply has to wait for the catalog.
	awaits subject
}

// parseQuery reads a packet that passed [isQuery]. Even with an error, the result can be replied to.
func parseQuery(packet []byte, tcp bool) (query, error) {
	q := query{packet: packet, tcp: tcp, limit: minUDPSize}
	if tcp {
		q.limit = maxTCPSize
	}
	end, compressed := skipName(packet, headerSize)
	if questions.count(packet) != 1 || compressed || end < 0 || end-headerSize > maxName || end+4 > len(packet) {
		return q, errMalformed
	}
	q.question = packet[headerSize : end+4]
	q.name = lowerASCII(packet[headerSize:end])
	q.qtype, q.class = uint16At(packet, end), uint16At(packet, end+2)

	offset := end + 4
	for range answers.count(packet) + authorities.count(packet) + additionals.count(packet) {
		if offset, _ = skipName(packet, offset); offset < 0 || offset+10 > len(packet) {
			return q, errMalformed
		}
		if uint16At(packet, offset) == typeOPT {
			if q.edns {
				return q, errMalformed
			}
			q.edns, q.ednsVersion = true, packet[offset+5]
			q.limit = max(q.limit, min(int(uint16At(packet, offset+2)), maxUDPSize))
		}
		if offset += 10 + int(uint16At(packet, offset+8)); offset > len(packet) {
			return q, errMalformed
		}
	}
	return q, nil
}

// skipName returns the offset after a name, or -1.
func skipName(packet []byte, offset int) (end int, compressed bool) {
	for offset < len(packet) {
		switch length := int(packet[offset]); {
		case length == 0:
			return offset + 1, false
		case length <= maxLabel:
			offset += 1 + length
		case length >= pointer>>8:
			return offset + 2, true
		default:
			return -1, false
		}
	}
	return -1, false
}

// lowerASCII leaves the lengths in a name alone, since they are all below 'A'.
func lowerASCII(name []byte) string {
	var lower [maxName]byte
	for i, c := range name {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		lower[i] = c
	}
	return string(lower[:len(name)])
}

// wireName encodes a dotted name, with or without the final dot.
func wireName(name string) (wire string, ok bool) {
	var b []byte
	for label := range strings.SplitSeq(strings.TrimSuffix(name, "."), ".") {
		if label == "" || len(label) > maxLabel {
			return "", false
		}
		b = append(append(b, byte(len(label))), label...)
	}
	return string(append(b, 0)), len(b) < maxName
}

// A reply is built in order: answers, authorities, additionals.
type reply struct {
	buf   []byte
	limit int // leaves room for the OPT record
	edns  bool
	rcode uint16
}

// newReply starts the reply to q, reusing the memory of buf.
func newReply(buf []byte, q *query, rcode uint16) reply {
	r := reply{buf: buf[:0], limit: q.limit, edns: q.edns, rcode: rcode}
	if q.edns {
		r.limit -= optSize
	}
	r.buf = append(r.buf, q.packet[0], q.packet[1], 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
	r.flag(flagResponse | flagRecursionAvailable | flagsOf(q.packet)&(maskOpcode|flagRecursionDesired) | rcode&maskRcode)
	if q.question != nil {
		r.buf = append(r.buf, q.question...)
		r.increment(questions)
	}
	return r
}

// emptyReply is a whole reply that says nothing but its code and flags.
func emptyReply(buf []byte, q *query, rcode, flags uint16) []byte {
	r := newReply(buf, q, rcode)
	r.flag(flags)
	return r.finish()
}

func (r *reply) flag(flags uint16) {
	binary.BigEndian.PutUint16(r.buf[2:], flagsOf(r.buf)|flags)
}

func (r *reply) increment(s section) {
	binary.BigEndian.PutUint16(r.buf[s:], uint16At(r.buf, int(s))+1)
}

// add appends a record for the name at offset owner, and reports whether it fitted.
// Only a missing answer makes a reply truncated: see RFC 2181, section 9.
func (r *reply) add(s section, owner int, rtype uint16, data []byte) bool {
	if len(r.buf)+12+len(data) > r.limit {
		if s == answers {
			r.flag(flagTruncated)
		}
		return false
	}
	r.buf = binary.BigEndian.AppendUint16(r.buf, pointer|uint16(owner))
	r.buf = binary.BigEndian.AppendUint16(r.buf, rtype)
	r.buf = binary.BigEndian.AppendUint16(r.buf, classINET)
	r.buf = binary.BigEndian.AppendUint32(r.buf, ttl)
	r.buf = binary.BigEndian.AppendUint16(r.buf, uint16(len(data)))
	r.buf = append(r.buf, data...)
	r.increment(s)
	return true
}

func (r *reply) finish() []byte {
	if r.edns {
		r.buf = append(r.buf, 0, 0, typeOPT, maxQuerySize>>8, maxQuerySize&0xff, byte(r.rcode>>4), 0, 0, 0, 0, 0)
		r.increment(additionals)
	}
	return r.buf
}
