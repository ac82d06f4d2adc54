// Package ucpprom exports the totals of ucp and ucpnet as Prometheus metrics, which
// docs/metrics.md lists.
package ucpprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/gouct/gouct/ucp"
)

// A Source is a Listener, Dialer, Upgrader, Mesh or Job of ucp, or a Listener or Dialer of ucpnet.
type Source interface{ Totals() ucp.Totals }

// NewCollector returns a collector whose metrics carry name in their "source" label. Each
// collector of a registry needs a name of its own.
func NewCollector(name string, source Source) prometheus.Collector {
	c := &collector{source: source}
	define := func(kind prometheus.ValueType, suffix, help string, labels ...string) metric {
		desc := prometheus.NewDesc("gouct_"+suffix, help, labels, prometheus.Labels{"source": name})
		c.descs = append(c.descs, desc)
		return metric{desc, kind}
	}
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	c.connections = define(counter, "connections_total", "Connections that were made.", "transport")
	c.open = define(gauge, "open_connections", "Connections that have not ended.", "transport")
	c.operations = define(counter, "operations_total", "Messages, calls and remote accesses.", "transport", "kind")
	c.bytes = define(counter, "bytes_total", "Bytes of streams, messages, requests and remote accesses.", "transport", "kind")
	c.events = define(counter, "events_total", "Messages that took a special way, and waits for a peer's window.", "transport", "kind")
	c.held = define(gauge, "held_bytes", "What has arrived, and the program has not received.", "transport")
	c.lanes = define(gauge, "lanes", "RDMA queue pairs and rails' sockets in use.", "transport")
	c.fallbacks = define(counter, "fallbacks_total", "Times that a connection passed a transport over.", "transport", "reason")
	c.failures = define(counter, "failures_total", "Connections that could not be made, or broke.", "stage", "reason")
	c.dropped = define(counter, "dropped_packets_total", "Packets that the ud transports received and threw away.")
	return c
}

type collector struct {
	source Source
	descs  []*prometheus.Desc

	connections, open, operations, bytes, events, held, lanes, fallbacks, failures, dropped metric
}

type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	emit := func(m metric, value uint64, labels ...string) {
		out <- prometheus.MustNewConstMetric(m.desc, m.kind, float64(value), labels...)
	}
	totals := c.source.Totals()
	for transport, t := range totals.Transports {
		emit(c.connections, t.Connections, transport)
		emit(c.open, uint64(t.Open), transport)
		emit(c.held, uint64(t.Held), transport)
		emit(c.lanes, uint64(t.Lanes), transport)
		emit(c.bytes, t.Written, transport, "written")
		emit(c.bytes, t.Read, transport, "read")
		emit(c.operations, t.Atomics, transport, "atomic")
		emit(c.operations, t.ServedAtomics, transport, "served_atomic")
		for kind, tally := range map[string]ucp.Tally{
			"sent": t.Sent, "received": t.Received, "called": t.Calls, "answered": t.Answered,
			"put": t.Put, "got": t.Got, "served_put": t.ServedPuts, "served_get": t.ServedGets,
		} {
			emit(c.operations, tally.Count, transport, kind)
			emit(c.bytes, tally.Bytes, transport, kind)
		}
		for kind, count := range map[string]uint64{
			"unexpected": t.Unexpected, "dropped": t.Dropped, "pushed": t.Pushed, "pulled": t.Pulled, "by_ring": t.ByRing, "credit_wait": t.CreditWaits,
		} {
			emit(c.events, count, transport, kind)
		}
	}
	for fallback, count := range totals.Fallbacks {
		emit(c.fallbacks, count, fallback.Transport, fallback.Reason)
	}
	for failure, count := range totals.Failures {
		emit(c.failures, count, string(failure.Stage), failure.Reason)
	}
	emit(c.dropped, totals.DroppedPackets)
}
