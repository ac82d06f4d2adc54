package tagmatch_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/tagmatch"
)

// A racingDevice takes commands and reports events through queues, so that a
// test can delay either as hardware does.
type racingDevice struct {
	t       *testing.T
	matcher tagmatch.Matcher[int, int]
	offload *tagmatch.Offload[int, int]
	sync    tagmatch.Sync
	room    int

	commands, events []func()
	list             []*entry
	enabled          int // how many of list may match
	unexpected       uint16

	// Software's view, in which every match must be the plain list's.
	posted                 []*entry
	forgotten              map[*entry]bool
	byDevice, forcedCancel int
}

func (d *racingDevice) command(run func()) {
	count := d.sync.Report()
	d.commands = append(d.commands, func() {
		run()
		if count == d.unexpected {
			d.enabled = len(d.list)
		}
	})
}

func (d *racingDevice) unlist(e *entry) bool {
	i := slices.Index(d.list, e)
	if i < 0 {
		return false
	}
	d.list = slices.Delete(d.list, i, i+1)
	if i < d.enabled {
		d.enabled--
	}
	return true
}

func (d *racingDevice) Append(e *entry) bool {
	if d.offload.Held() == d.room || e.Value%23 == 0 {
		return false
	}
	d.command(func() { d.list = append(d.list, e) })
	return true
}

func (d *racingDevice) Withdraw(e *entry) {
	d.command(func() {
		if d.unlist(e) {
			d.events = append(d.events, func() {
				if !d.forgotten[e] && d.offload.Withdrawn(e) {
					d.drop(e)
				}
			})
		}
	})
}

func (d *racingDevice) Forget(e *entry) {
	d.forgotten[e] = true
	d.forcedCancel++
	d.command(func() { d.unlist(e) })
}

func (d *racingDevice) drop(e *entry) {
	require.NotNil(d.t, takeFirst(&d.posted, func(p *entry) bool { return p == e }))
}

func (d *racingDevice) arrive(tag uint64) {
	wanted := func(e *entry) bool { return matches(e, tag) }
	if i := slices.IndexFunc(d.list[:d.enabled], wanted); i >= 0 {
		e := d.list[i]
		d.unlist(e)
		d.events = append(d.events, func() {
			require.Same(d.t, takeFirst(&d.posted, wanted), e)
			d.offload.Consumed(e)
			d.byDevice++
		})
		return
	}
	d.unexpected++
	d.events = append(d.events, func() {
		require.Same(d.t, takeFirst(&d.posted, wanted), d.offload.Unexpected(tag))
		d.sync.Handled()
	})
}

func runOne(queue *[]func()) {
	if len(*queue) > 0 {
		run := (*queue)[0]
		*queue = (*queue)[1:]
		run()
	}
}

func (d *racingDevice) poll() {
	runOne(&d.events)
	d.offload.Refill()
	if d.sync.Due(d.offload.Held()) {
		d.command(func() {})
	}
}

func TestOffloadMatchesAsAPlainListDoes(t *testing.T) {
	var byDevice, forced int
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 2))
		d := &racingDevice{t: t, room: 1 + int(seed%9), forgotten: map[*entry]bool{}}
		d.offload = tagmatch.NewOffload(&d.matcher, d)
		suspended := false
		for step := range 2000 {
			switch choice := rng.IntN(100); {
			case choice < 10:
				e := &entry{Value: step}
				d.posted = append(d.posted, e)
				d.offload.Post(e, rng.Uint64N(4), masks[rng.IntN(len(masks))])
			case choice < 20:
				d.arrive(rng.Uint64N(4))
			case choice < 22 && len(d.posted) > 0:
				if e := d.posted[rng.IntN(len(d.posted))]; d.offload.Cancel(e) {
					d.drop(e)
				}
			case choice == 22 && suspended:
				d.offload.Resume()
				suspended = false
			case step%400 == 399 && !suspended:
				d.offload.Suspend()
				suspended = true
			case choice < 65:
				runOne(&d.commands)
			default:
				d.poll()
			}
		}
		d.offload.Suspend()
		for len(d.commands)+len(d.events) > 0 {
			runOne(&d.commands)
			d.poll()
		}
		require.Zero(t, d.offload.Held())
		require.Empty(t, d.list)
		byDevice, forced = byDevice+d.byDevice, forced+d.forcedCancel
	}
	require.Greater(t, byDevice, 1000)
	require.Greater(t, forced, 1000)
}

func TestSyncIsDueBeforeTheCountCanWrap(t *testing.T) {
	var s tagmatch.Sync
	syncs := 0
	for range 1 << 17 {
		s.Handled()
		if s.Due(0) {
			s.Report()
			syncs++
		}
	}
	require.Equal(t, 8, syncs)
	require.False(t, s.Due(1))
	s.Handled()
	require.True(t, s.Due(1))
}
