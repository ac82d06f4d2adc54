//go:build guest

package connections

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp"
)

// TestOnSoftRoCE runs the tests that name onSoftRoCE, one at a time, since some cut the guest's one wire.
func TestOnSoftRoCE(t *testing.T) {
	setup := fmt.Sprintf("%sexport GOUCT_SOAK=%q", guest.SoftRoCE, os.Getenv("GOUCT_SOAK"))
	guest.Machine{Setup: setup, Timeout: scaled(10*time.Minute, time.Hour)}.Run(t, func(t *testing.T) {
		for _, test := range []func(*testing.T){
			TestLateRepliesCostNothing,
			TestAbandonedTagsCostNothing,
			TestACallTimesOutAloneWhileThePeerIsStopped,
			TestShutdownReportsAnyLoss,
			TestWhatShutdownConfirmsSurvivesAKill,
			TestCloseReportsALossThatIsKnown,
			TestCloseDoesNotWaitForAStoppedPeer,
			TestAnHTTPClientTimesOutOnAStoppedServer,
			TestAnHTTPServerShutsDownDespiteStoppedClients,
			TestCloseCutsNoTransferToASlowReader,
			TestAWriterNeverSeesEOF,
			TestACleanCloseIsNeverAFailure,
			TestTheCollectorClosesADroppedConn,
			TestAMeshConnectsAgainAfterALookupFails,
			TestAMeshConnectsAgainToARankThatRestarts,
			TestWritesSurviveAnExit,
			TestBulkSurvivesAnExitBeforeItIsRead,
			TestMessagesSurviveAnExit,
			TestADeadPeerIsAFailureAndNotAClose,
			TestPoolsRecoverFromARestart,
			TestAClosedKeyFailsOnlyItsCall,
			TestAClosedKeyNeverOpensLaterMemory,
			TestALongMessageFromMemoryWaitsForItsReceiver,
			TestClosedMemoryFaults,
			TestAccessEndsWhenCloseReturns,
			TestReadOnlyMemoryIsNotWritten,
			TestRegistrationsMayOverlap,
			TestUnreceivedTagsDoNotStarveAPostedReceive,
			TestHandlersThatReplyDoNotDeadlock,
			TestAHandlersPanicEndsOnlyItsConn,
			TestCallsTimeOutAloneWhileThePeerIsStopped,
			TestAStoppedPeerIsNotDead,
			TestRandomScriptsGiveOnlyASocketsOutcomes,
			testLittleLockedMemory,
		} {
			name := runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name()
			t.Run(name[strings.LastIndex(name, ".")+len(".Test"):], test)
		}
	})
}

// testLittleLockedMemory needs a device that charges for what it registers.
func testLittleLockedMemory(t *testing.T) {
	on(t, onSoftRoCE, func(t *testing.T, b *bed) {
		const size, limit = 64 * mib, 8 * mib
		peer := testenv.NewProgram(t, func(link *testenv.Link) {
			require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}))
			require.NoError(t, syscall.Setuid(65534))
			// Allocated before RDMA is in use, as a server's memory is.
			l := b.listen(anyPort).(*ucp.Listener)
			memory, err := l.Allocate(size, ucp.RemoteAll)
			require.NoError(t, err)
			fill(memory.Bytes()[size-mib:], 1)
			link.Send(l.Addr().String())
			c := b.accept(l).(*ucp.Conn)
			link.Send(share(t, c, memory))
			link.Send(c.Path().String())
		}).Start()
		c, got := b.dial(testenv.Receive[string](peer.Link)).(*ucp.Conn), make([]byte, mib)
		remote := open(t, c, testenv.Receive[[]byte](peer.Link))
		require.Regexp(t, "(?i)lock", testenv.Receive[string](peer.Link), "Path says why access is slower")
		require.NoError(t, errors.Join(remote.Get(patient(t), got, size-mib), same(data(mib, 1), got)))
		_, err := remote.WriteAt(data(mib, 2), 8)
		require.NoError(t, errors.Join(err, remote.Get(patient(t), got, 8), same(data(mib, 2), got)))
		for want := range uint64(2) {
			old, err := remote.FetchAdd(patient(t), 0, 1)
			require.NoError(t, err)
			require.Equal(t, want, old)
		}
	})
}
