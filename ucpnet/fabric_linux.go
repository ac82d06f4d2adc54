package ucpnet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ibv/rdmacm"
)

// Between hosts the side channel is rdma_cm, whose ports are apart from TCP's. A question is
// a request to connect, and its answer is the text of the refusal.

const (
	// surveyTime bounds finding out whether an address answers.
	surveyTime = 5 * time.Second
	// An address that has answered is asked again after answerLife, which takes one round
	// trip. One that has not is asked after silenceLife, in the background.
	answerLife, silenceLife = time.Second, 10 * time.Second
	maxSurveys              = 4096
)

func hasRDMA() bool {
	_, err := os.Stat("/dev/infiniband/rdma_cm")
	return err == nil
}

func (u *upgradingListener) listenOnFabric() {
	own := u.Addr().(*net.TCPAddr)
	if own.IP.IsLoopback() || !hasRDMA() {
		return
	}
	address := own.String()
	if own.IP.IsUnspecified() {
		address = ":" + strconv.Itoa(own.Port)
	}
	requests, err := rdmacm.Listen(u.ctx, address)
	u.tasks.Go(func() {
		for {
			pause := answerLife // the port may be held by the process that this one is replacing
			if err == nil {
				// A listener of rdma_cm stops working if the process changes its user, and a new one does not.
				err, pause = u.serveFabric(requests), answerLife/10
			} else if !errors.Is(err, unix.EADDRINUSE) && !errors.Is(err, unix.EADDRNOTAVAIL) {
				u.config.logger().Warn("ucpnet: peers on RDMA will stay on TCP", "error", err)
				return
			}
			if !sleep(u.ctx, pause) {
				return
			}
			u.config.logger().Debug("ucpnet: listening on RDMA again", "after", err)
			requests, err = rdmacm.Listen(u.ctx, address)
		}
	})
}

// serveFabric answers until that fails, and then closes requests.
func (u *upgradingListener) serveFabric(requests *rdmacm.Listener) error {
	defer func() { _ = requests.Close() }() // it has no data
	for {
		request, err := requests.Next(u.ctx)
		if err != nil {
			return err
		}
		verdict := no
		if q, ok := parseQuestion(request.RequestData()); ok {
			verdict = u.answer(q)
		}
		_ = request.Reject(verdict.encode()) // it fails only if the dialer has gone
	}
}

// sleep returns false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// A fabricChannel is the dialer's way to one address.
type fabricChannel struct {
	address   string
	announced *question // and not claimed
}

func (*fabricChannel) transport() string { return rdma }

func (c *fabricChannel) ask(ctx context.Context, q question) (answer, error) {
	c.announced = nil
	if q.verb == announce {
		c.announced = &q
	}
	conn, err := rdmacm.Resolve(ctx, c.address, rdmacm.Options{})
	if err != nil {
		return no, err
	}
	// The peer's kernel tells requests apart by their queue pair, so this needs a real one.
	device, err := ibv.Open(conn.Device())
	if err != nil {
		return no, errors.Join(err, conn.Close())
	}
	defer func() { _, _ = conn.Close(), device.Close() }() // they have carried nothing
	pd, pdErr := device.AllocPD()
	cq, cqErr := device.CreateCQ(ibv.CQConfig{})
	if err := errors.Join(pdErr, cqErr); err != nil {
		return no, err
	}
	if _, err := conn.CreateQP(pd, ibv.QPConfig{SendCQ: cq}); err != nil {
		return no, err
	}
	_, err = conn.Connect(ctx, q.encode())
	if refusal := new(rdmacm.RejectError); errors.As(err, &refusal) {
		return parseAnswer(refusal.PrivateData), nil
	}
	return no, err
}

func (c *fabricChannel) close() {
	if c.announced == nil {
		return
	}
	q := *c.announced
	q.verb = withdraw
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = c.ask(ctx, q) // the announcement also lapses by itself
	}()
}

// A survey is what is known of one address on the fabric.
type survey struct {
	done     chan struct{}
	deadline time.Time // after which nobody waits for it
	// These are set before done is closed.
	why      *obstacle // nil if a listener is there
	answered bool
	ended    time.Time
}

// surveys are facts about the network, so all dialers share them.
var surveys = struct {
	sync.Mutex
	byAddress map[string]*survey
}{byAddress: map[string]*survey{}}

var surveyPending = newObstacle(rdma, "timeout", "the peer has not answered over RDMA within DiscoveryTimeout")

// findOnFabric returns a channel to the listener at an address, if it has one.
func findOnFabric(ctx context.Context, config *Config, to netip.AddrPort) ([]channel, *obstacle) {
	if ip := to.Addr(); ip.IsLoopback() || ip.IsUnspecified() || !hasRDMA() || !isNearby(ip) {
		return nil, plainPeer
	}
	s := currentSurvey(to.String(), config.discoveryTimeout())
	ctx, cancel := context.WithDeadline(ctx, s.deadline)
	defer cancel()
	select {
	case <-s.done:
	case <-ctx.Done():
	}
	switch {
	case !s.isDone():
		return nil, surveyPending
	case s.why != nil:
		return nil, s.why
	}
	return []channel{&fabricChannel{address: to.String()}}, plainPeer
}

// isNearby keeps RDMA's packets off the internet.
func isNearby(ip netip.Addr) bool {
	if ip.IsPrivate() || ip.IsLinkLocalUnicast() {
		return true
	}
	own, _ := net.InterfaceAddrs() // none, if it fails
	return slices.ContainsFunc(own, func(a net.Addr) bool {
		subnet, ok := a.(*net.IPNet)
		return ok && subnet.Contains(ip.AsSlice())
	})
}

func (s *survey) isDone() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

// currentSurvey starts one unless the last still holds.
func currentSurvey(address string, wait time.Duration) *survey {
	surveys.Lock()
	defer surveys.Unlock()
	last := surveys.byAddress[address]
	switch {
	case last == nil:
	case !last.isDone() || time.Since(last.ended) < answerLife:
		return last
	case !last.answered && time.Since(last.ended) < silenceLife:
		return last
	case !last.answered:
		wait = 0
	}
	if len(surveys.byAddress) == maxSurveys {
		clear(surveys.byAddress)
	}
	s := &survey{done: make(chan struct{}), deadline: time.Now().Add(wait)}
	surveys.byAddress[address] = s
	go s.run(address, max(surveyTime, wait))
	return s
}

func (s *survey) run(address string, limit time.Duration) {
	defer close(s.done)
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	verdict, err := (&fabricChannel{address: address}).ask(ctx, question{verb: hello})
	s.answered, s.ended = err == nil, time.Now()
	if err != nil {
		s.why = &obstacle{rdma, "unreachable", fmt.Errorf("the peer cannot be reached over RDMA: %w", err)}
	} else if verdict == no {
		s.why = plainPeer
	}
}

// forgetSurvey is for an address where nothing listens now, so that a server which starts
// there is found at once.
func forgetSurvey(address string) {
	surveys.Lock()
	defer surveys.Unlock()
	if s := surveys.byAddress[address]; s != nil && s.isDone() && s.answered {
		delete(surveys.byAddress, address)
	}
}
