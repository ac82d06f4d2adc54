package pmi

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gouct/gouct/ucs"
)

// A launcher's store takes short text only, and has no way to quote. So a key
// is hashed, and a value becomes "length:base64", cut into numbered entries.
const (
	maxEntryName = 60
	// maxEntrySize keeps a whole request within MPICH's line of 1024 bytes.
	maxEntrySize = 768
	minEntrySize = 64
)

var encoding = base64.RawURLEncoding

func entryName(rank int, key string) string {
	sum := sha256.Sum256([]byte(key))
	return fmt.Sprintf("gouct.%d.%s.", rank, encoding.EncodeToString(sum[:16]))
}

// A launcher is mpiexec or srun, at the other end of a wire.
type launcher struct {
	wire      wire
	dialect   *dialect
	entrySize int
	// The fields that name the job's store in each kind of request.
	putScope, getScope []string
}

// ask sends a request, and returns its reply whatever the code in that.
func (l *launcher) ask(ctx context.Context, v verb, fields ...string) (message, error) {
	reply, err := l.wire.exchange(ctx, l.dialect, slices.Concat([]string{"cmd=" + v.request}, fields))
	if err == nil && reply["cmd"] != v.reply {
		return nil, malformed("%.40q in answer to %s", reply["cmd"], v.request)
	}
	return reply, err
}

// call is ask for a request that must succeed.
func (l *launcher) call(ctx context.Context, v verb, fields ...string) (message, error) {
	reply, err := l.ask(ctx, v, fields...)
	if err == nil && reply.failed() {
		return nil, fmt.Errorf("%w: the launcher refused %s with code %.20q %.100q", ucs.ErrPeerFailed, v.request, reply["rc"], reply["msg"]+reply["errmsg"])
	}
	return reply, err
}

func (l *launcher) putValue(ctx context.Context, name string, value []byte) error {
	text := fmt.Sprintf("%d:%s", len(value), encoding.EncodeToString(value))
	for i := 0; text != ""; i++ {
		n := min(len(text), l.entrySize)
		fields := slices.Concat(l.putScope, []string{fmt.Sprint("key=", name, i), "value=" + text[:n]})
		if _, err := l.call(ctx, l.dialect.put, fields...); err != nil {
			return err
		}
		text = text[n:]
	}
	return nil
}

func (l *launcher) getValue(ctx context.Context, name string) ([]byte, error) {
	first, err := l.getEntry(ctx, name, 0)
	if err != nil {
		return nil, err
	}
	count, start, _ := strings.Cut(first, ":")
	length, err := strconv.Atoi(count)
	if err != nil || length < 0 || length > MaxValue {
		return nil, malformed("a value of the length %.20q", count)
	}
	text := []byte(start)
	for i := 1; len(text) < encoding.EncodedLen(length); i++ {
		entry, err := l.getEntry(ctx, name, i)
		if err != nil {
			return nil, err
		}
		text = append(text, entry...)
	}
	value, err := encoding.AppendDecode([]byte{}, text)
	if err != nil || len(value) != length {
		return nil, malformed("a damaged value")
	}
	return value, nil
}

func (l *launcher) getEntry(ctx context.Context, name string, i int) (string, error) {
	reply, err := l.ask(ctx, l.dialect.get, slices.Concat(l.getScope, []string{fmt.Sprint("key=", name, i)})...)
	switch {
	case err != nil:
		return "", err
	case reply.failed() || strings.EqualFold(reply["found"], "false"):
		return "", ErrNotFound
	case reply["value"] == "":
		return "", malformed("an empty value")
	}
	return reply["value"], nil
}

func (l *launcher) barrier(ctx context.Context) error {
	_, err := l.call(ctx, l.dialect.barrier)
	return err
}

// finalizeTimeout bounds Close. The answer comes from this very host.
const finalizeTimeout = 10 * time.Second

func (l *launcher) close(finalize bool) (err error) {
	if finalize {
		ctx, cancel := context.WithTimeout(context.Background(), finalizeTimeout)
		defer cancel()
		_, err = l.call(ctx, l.dialect.finalize)
	}
	return errors.Join(err, l.wire.conn.Close())
}
