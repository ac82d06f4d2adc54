package pmi

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"

	"github.com/gouct/gouct/ucs"
)

// A message is the fields of a reply, its command under "cmd".
type message map[string]string

func (m message) number(field string) (int, error) {
	n, err := strconv.Atoi(m[field])
	if err != nil || n < 0 {
		return 0, malformed("%s=%.40q in %.40q", field, m[field], m["cmd"])
	}
	return n, nil
}

// failed reports whether the reply carries an error code. Some carry no code.
func (m message) failed() bool { return m["rc"] != "" && m["rc"] != "0" }

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: the launcher sent %s", ucs.ErrProtocol, fmt.Sprintf(format, args...))
}

// maxMessage is far above the kilobyte that launchers send.
const maxMessage = 64 << 10

// A dialect is a version of the wire protocol.
type dialect struct {
	// format joins fields, each "name=value", into a request.
	format func(fields []string) []byte
	// parse takes the first reply from b, or nothing if it is not whole yet.
	parse func(b []byte) (reply message, used int, err error)

	put, get, barrier, finalize verb
}

// A verb is the command of a request, and that of its reply.
type verb struct{ request, reply string }

// pmi1 has a line for each message: "cmd=get key=k\n".
var pmi1 = dialect{
	format:   func(fields []string) []byte { return []byte(strings.Join(fields, " ") + "\n") },
	parse:    parseLine,
	put:      verb{"put", "put_result"},
	get:      verb{"get", "get_result"},
	barrier:  verb{"barrier_in", "barrier_out"},
	finalize: verb{"finalize", "finalize_ack"},
}

// pmi2 has a length of six characters first: "18    cmd=kvs-get;key=k;".
var pmi2 = dialect{
	format: func(fields []string) []byte {
		body := strings.Join(fields, ";") + ";"
		return fmt.Appendf(nil, "%-*d%s", lengthSize, len(body), body)
	},
	parse:    parseCounted,
	put:      verb{"kvs-put", "kvs-put-response"},
	get:      verb{"kvs-get", "kvs-get-response"},
	barrier:  verb{"kvs-fence", "kvs-fence-response"},
	finalize: verb{"finalize", "finalize-response"},
}

const lengthSize = 6

func parseLine(b []byte) (message, int, error) {
	line, _, whole := bytes.Cut(b, []byte("\n"))
	if len(line) > maxMessage {
		return nil, 0, malformed("a line of over %d bytes", maxMessage)
	}
	if !whole {
		return nil, 0, nil
	}
	reply, err := parseFields(strings.Fields(string(line)))
	return reply, len(line) + 1, err
}

func parseCounted(b []byte) (message, int, error) {
	if len(b) < lengthSize {
		return nil, 0, nil
	}
	n, err := strconv.Atoi(string(bytes.TrimSpace(b[:lengthSize])))
	if err != nil || n <= 0 || n > maxMessage {
		return nil, 0, malformed("the length %q", b[:lengthSize])
	}
	if len(b) < lengthSize+n {
		return nil, 0, nil
	}
	// A doubled semicolon stands for itself.
	const escaped = "\x00"
	fields := strings.Split(strings.ReplaceAll(string(b[lengthSize:][:n]), ";;", escaped), ";")
	for i := range fields {
		fields[i] = strings.ReplaceAll(fields[i], escaped, ";")
	}
	reply, err := parseFields(fields)
	return reply, lengthSize + n, err
}

// parseFields skips what is no field, such as the later words of an error text.
func parseFields(fields []string) (message, error) {
	reply := message{}
	for _, field := range fields {
		if name, value, ok := strings.Cut(field, "="); ok && reply[name] == "" {
			reply[name] = value
		}
	}
	if reply["cmd"] == "" {
		return nil, malformed("a message with no command: %.60q", strings.Join(fields, " "))
	}
	return reply, nil
}
