package connections

import (
	"context"
	"net"
	"testing"

	"github.com/gouct/gouct/test/conntest"
)

func TestRandomScriptsGiveOnlyASocketsOutcomes(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		dial := b.dialFunc()
		conntest.Run(t, conntest.Subject{
			Listen:     func() (net.Listener, error) { return b.tryListen(anyPort) },
			Dial:       func(address string) (net.Conn, error) { return dial(context.Background(), "tcp", address) },
			OneProcess: b.kind == onModel,
			Differences: map[kind]conntest.Differences{
				onTCP: {WindowOverTCP: mib}, onModel: {ConfirmsWrites: true}, onSoftRoCE: {ConfirmsWrites: true},
			}[b.kind],
			Scripts:  light(map[kind]int{onSHM: 100, onTCP: 100, onModel: 40, onSoftRoCE: 10}[b.kind]),
			Patience: patience,
		})
	})
}
