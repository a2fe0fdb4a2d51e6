package resolver

import (
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	// optSize is that of an OPT record without options.
	optSize = 11
	// rcodeBadVersion is an extended code: its high bits go in the OPT record.
	rcodeBadVersion dnsmessage.RCode = 16
)

type section int

const (
	answers section = iota
	authorities
	additionals
)

// A reply is built in order: answers, authorities, additionals. It takes the records
// that fit the client's limit.
type reply struct {
	builder   dnsmessage.Builder
	name      dnsmessage.Name // the question's
	unmasked  []byte          // that name in the query's packet
	limit     int             // leaves room for the OPT record
	edns      bool
	rcode     dnsmessage.RCode
	answered  bool
	truncated bool
}

// newReply starts the reply to q, reusing the memory of buf.
func newReply(buf []byte, q *query, rcode dnsmessage.RCode, authoritative bool) reply {
	b := dnsmessage.NewBuilder(buf[:0], dnsmessage.Header{
		ID: q.header.ID, OpCode: q.header.OpCode, RecursionDesired: q.header.RecursionDesired,
		Response: true, RecursionAvailable: true, Authoritative: authoritative, RCode: rcode & 0xf,
	})
	b.EnableCompression()
	if q.question.Name.Length > 0 && b.StartQuestions() == nil {
		_ = b.Question(q.question) // what dnsmessage has read, it can write
	}
	limit, name := q.limit, &q.question.Name
	if q.edns {
		limit -= optSize
	}
	return reply{builder: b, name: *name, unmasked: q.packet[headerSize:][:name.Length], limit: limit, edns: q.edns, rcode: rcode}
}

// emptyReply is a whole reply that says nothing but its code.
func emptyReply(buf []byte, q *query, rcode dnsmessage.RCode) []byte {
	r := newReply(buf, q, rcode, false)
	return r.finish()
}

// truncatedReply sends the client to TCP.
func truncatedReply(buf []byte, q *query) []byte {
	r := newReply(buf, q, dnsmessage.RCodeSuccess, false)
	r.truncated = true
	return r.finish()
}

func owner(name dnsmessage.Name) dnsmessage.ResourceHeader {
	return dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: ttl}
}

// addAddress reports whether the record fitted.
func (r *reply) addAddress(s section, name dnsmessage.Name, addr netip.Addr) bool {
	before := r.enter(s)
	if addr.Is4() {
		return r.keep(s, before, r.builder.AResource(owner(name), dnsmessage.AResource{A: addr.As4()}))
	}
	return r.keep(s, before, r.builder.AAAAResource(owner(name), dnsmessage.AAAAResource{AAAA: addr.As16()}))
}

// addSRV reports whether the answer fitted.
func (r *reply) addSRV(record dnsmessage.SRVResource) bool {
	before := r.enter(answers)
	return r.keep(answers, before, r.builder.SRVResource(owner(r.name), record))
}

func (r *reply) addSOA(s section, name dnsmessage.Name, record dnsmessage.SOAResource) {
	before := r.enter(s)
	r.keep(s, before, r.builder.SOAResource(owner(name), record))
}

// enter moves on to a section, and returns a copy of the builder. A builder can neither
// tell its size nor take a record back, but a copy can be finished, or returned to.
func (r *reply) enter(s section) dnsmessage.Builder {
	switch s { // these fail only for sections that are out of order
	case answers:
		_ = r.builder.StartAnswers()
	case authorities:
		_ = r.builder.StartAuthorities()
	case additionals:
		_ = r.builder.StartAdditionals()
	}
	return r.builder
}

// keep takes the last record back unless it was written and fits.
// Only a missing answer makes a reply truncated: see RFC 2181, section 9.
func (r *reply) keep(s section, before dnsmessage.Builder, err error) bool {
	trial := r.builder
	if message, _ := trial.Finish(); err != nil || len(message) > r.limit {
		r.builder, r.truncated = before, r.truncated || s == answers
		return false
	}
	r.answered = r.answered || s == answers
	return true
}

func (r *reply) finish() []byte {
	if r.edns {
		var opt dnsmessage.ResourceHeader
		r.enter(additionals)
		_ = opt.SetEDNS0(maxQuerySize, r.rcode, false)
		_ = r.builder.OPTResource(opt, dnsmessage.OPTResource{}) // there is nothing in it to refuse
	}
	message, _ := r.builder.Finish() // fails only for a builder that was not started
	if r.truncated {
		message[2] |= 0x02 // the builder took its flags before this was known
	}
	copy(message[headerSize:], r.unmasked) // undoes maskDots
	return message
}
