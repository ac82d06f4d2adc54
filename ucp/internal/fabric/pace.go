package fabric

import "time"

// A pace is what has been measured of a rail.
type pace struct {
	latency time.Duration // the least seen
	// bytes and seconds are sums over the rail's rounds, in which the older count less.
	bytes, seconds float64
	rounds         int       // under way
	since          time.Time // when the time that is not in seconds yet began
}

const (
	paceDecay = 0.9
	// A round is as long as the rail carries in its latency and this much time. That keeps
	// the rail busy, and yet no job ends long after the others because of a slow rail.
	deviceRoundTime = time.Millisecond
	socketRoundTime = 4 * time.Millisecond
	minRound        = 64 << 10
	maxRound        = 16 << 20
	// deviceRound holds 16 of the largest blocks that caches use, so that they share a
	// doorbell. Only a device that would take over slowRoundTime for that gets less.
	deviceRound   = 2 << 20
	slowRoundTime = 50 * time.Millisecond

	minPatience     = 500 * time.Millisecond
	unknownPatience = 2 * time.Second
	// patienceFactor allows for a rail that others have begun to share.
	patienceFactor = 8
)

func (p *pace) noteLatency(d time.Duration) {
	if p.latency == 0 || d < p.latency {
		p.latency = d
	}
}

// speed returns bytes a second, or zero if that is not known yet.
func (p *pace) speed() float64 {
	if p.seconds == 0 {
		return 0
	}
	return p.bytes / p.seconds
}

func (p *pace) begin() {
	if p.rounds == 0 {
		p.since = time.Now()
	}
	p.rounds++
}

// end notes a round that has moved so many bytes, or none because it has failed.
func (p *pace) end(moved int) {
	now := time.Now()
	if moved > 0 {
		p.bytes = p.bytes*paceDecay + float64(moved)
		p.seconds = p.seconds*paceDecay + now.Sub(p.since).Seconds()
	}
	p.rounds, p.since = p.rounds-1, now
}

func (p *pace) carriedIn(d time.Duration) int { return int(min(p.speed()*d.Seconds(), maxRound)) }

// roundSize returns the most bytes for the next round.
func (p *pace) roundSize(oneSided bool) int {
	switch {
	case !oneSided:
		return max(p.carriedIn(p.latency+socketRoundTime), minRound)
	case p.speed() == 0:
		return deviceRound
	}
	return max(p.carriedIn(p.latency+deviceRoundTime), min(p.carriedIn(slowRoundTime), deviceRound), minRound)
}

// patience returns how long a lane with so many bytes under way may make no progress.
func (p *pace) patience(size int) time.Duration {
	if p.speed() == 0 {
		return unknownPatience
	}
	return minPatience + patienceFactor*(p.latency+time.Duration(float64(size)/p.speed()*float64(time.Second)))
}
