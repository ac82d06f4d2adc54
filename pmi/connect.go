package pmi

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/gouct/gouct/ucs"
)

// environment is os.Getenv, or a test's stand-in.
type environment func(name string) string

func (env environment) number(name string) (int, error) {
	n, err := strconv.Atoi(strings.TrimSpace(env(name)))
	if err != nil || n < 0 {
		return 0, fmt.Errorf("%w: %s is %q, not a number", ucs.ErrInvalid, name, env(name))
	}
	return n, nil
}

// joined is set once the launcher is reached: it counts each rank once.
var joined atomic.Bool

func connect(ctx context.Context, env environment) (*Client, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if env("PMI_FD") == "" && env("PMI_PORT") == "" {
		if err := checkAlone(env); err != nil {
			return nil, err
		}
		return newClient(0, 1, nil), nil
	}
	if joined.Swap(true) {
		return nil, fmt.Errorf("%w: this process has joined its job before: share that client", ucs.ErrInvalid)
	}
	conn, err := reachLauncher(ctx, env)
	if err != nil {
		joined.Store(false)
		return nil, err
	}
	return introduce(ctx, conn, env)
}

func reachLauncher(ctx context.Context, env environment) (net.Conn, error) {
	if env("PMI_FD") == "" {
		return new(net.Dialer).DialContext(ctx, "tcp", strings.TrimSpace(env("PMI_PORT")))
	}
	fd, err := env.number("PMI_FD")
	if err != nil {
		return nil, err
	}
	return inherit(fd)
}

// introduce opens the conversation on conn, which it takes over.
func introduce(ctx context.Context, conn net.Conn, env environment) (*Client, error) {
	l := &launcher{wire: wire{conn: conn}, dialect: &pmi1, entrySize: maxEntrySize}
	start := l.startPMI1
	if env("PMI_JOBID") != "" { // which srun sets, and mpiexec does not
		start = l.startPMI2
	}
	rank, size, err := start(ctx, env)
	if err == nil && rank >= size {
		err = fmt.Errorf("%w: the launcher gave rank %d in a job of %d", ucs.ErrProtocol, rank, size)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return newClient(rank, size, l), nil
}

func (l *launcher) startPMI1(ctx context.Context, env environment) (rank, size int, err error) {
	if env("PMI_FD") == "" {
		rank, size, err = l.identify(ctx, env)
	} else {
		var rankErr, sizeErr error
		rank, rankErr = env.number("PMI_RANK")
		size, sizeErr = env.number("PMI_SIZE")
		err = errors.Join(rankErr, sizeErr)
	}
	if err != nil {
		return 0, 0, err
	}
	if _, err := l.call(ctx, verb{"init", "response_to_init"}, "pmi_version=1", "pmi_subversion=1"); err != nil {
		return 0, 0, err
	}
	limits, err := l.call(ctx, verb{"get_maxes", "maxes"})
	if err != nil {
		return 0, 0, err
	}
	keyLimit, keyErr := limits.number("keylen_max")
	valueLimit, valueErr := limits.number("vallen_max")
	if err := errors.Join(keyErr, valueErr); err != nil {
		return 0, 0, err
	}
	// Both count a terminating zero.
	l.entrySize = min(l.entrySize, valueLimit-1)
	if keyLimit <= maxEntryName || l.entrySize < minEntrySize {
		return 0, 0, fmt.Errorf("the launcher takes keys of only %d bytes and values of %d: %w", keyLimit, valueLimit, errors.ErrUnsupported)
	}
	store, err := l.call(ctx, verb{"get_my_kvsname", "my_kvsname"})
	l.putScope = []string{"kvsname=" + store["kvsname"]}
	l.getScope = l.putScope
	return rank, size, err
}

// identify tells a launcher that was dialed which process this is.
func (l *launcher) identify(ctx context.Context, env environment) (rank, size int, err error) {
	id, err := env.number("PMI_ID")
	if err != nil {
		return 0, 0, err
	}
	if _, err := l.call(ctx, verb{"initack", "initack"}, fmt.Sprint("pmiid=", id)); err != nil {
		return 0, 0, err
	}
	var values [3]int
	for i, name := range [...]string{"size", "rank", "debug"} {
		setting, err := l.wire.receive(ctx, l.dialect)
		if err != nil {
			return 0, 0, err
		}
		values[i], err = setting.number(name)
		if err != nil {
			return 0, 0, err
		}
	}
	return values[1], values[0], nil
}

func (l *launcher) startPMI2(ctx context.Context, env environment) (rank, size int, err error) {
	if rank, err = env.number("PMI_RANK"); err != nil {
		return 0, 0, err
	}
	job := strings.TrimSpace(env("PMI_JOBID"))
	if strings.ContainsAny(job, "; \n") {
		return 0, 0, fmt.Errorf("%w: PMI_JOBID is %q", ucs.ErrInvalid, job)
	}
	// The first exchange is in the older syntax.
	if _, err := l.call(ctx, verb{"init", "response_to_init"}, "pmi_version=2", "pmi_subversion=0"); err != nil {
		return 0, 0, err
	}
	l.dialect = &pmi2
	place, err := l.call(ctx, verb{"fullinit", "fullinit-response"}, "pmijobid="+job, fmt.Sprint("pmirank=", rank), "threaded=FALSE")
	if err != nil {
		return 0, 0, err
	}
	rank, rankErr := place.number("rank")
	size, sizeErr := place.number("size")
	store, err := l.call(ctx, verb{"job-getid", "job-getid-response"})
	l.getScope = []string{"jobid=" + store["jobid"], "srcid=-1"}
	return rank, size, errors.Join(rankErr, sizeErr, err)
}
