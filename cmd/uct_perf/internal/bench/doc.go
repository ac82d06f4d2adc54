// Package bench runs the tests of uct_perf.
//
// A [Client] runs each test against a process that calls [Serve], or against
// itself. The two agree over a control connection, which carries none of the
// timed data. A test is a series of rounds, whose lengths the client chooses:
//
//	prepare the buffers | meet | timed loop and flush | meet | check the buffers
//
// The warm-up is rounds of growing length, and the measurement one long round
// that uses the same buffer for every operation. With [Params.Verify] the loops
// are the same, but each operation of a round has a slot of its own, so that
// all its bytes can be compared afterwards, off the clock.
package bench
