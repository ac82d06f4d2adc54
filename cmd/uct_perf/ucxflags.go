package main

import (
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// addUCXFlags adds the flags of ucx_perftest that have nothing to change here, so
// that its command lines and batch files still run, or say why they cannot.
func addUCXFlags(f *pflag.FlagSet) {
	const noGPU, noDaemon = "GPU kernels cannot start transfers", "there is no daemon"
	u := newFlagSet()
	u.FuncP("mpi", "P", "", only("a launcher's job always plays both parts", "1"))
	u.FuncP("receive-mode", "r", "", checking(oneOf("recv", "recv_data")))
	u.FuncP("async", "A", "", checking(oneOf("thread", "thread_spinlock", "thread_mutex", "signal")))
	u.FuncP("thread-mode", "M", "", checking(oneOf("single", "serialized", "multi")))
	for short, name := range map[string]string{"B": "nonblock", "I": "wakeup", "e": "error-handling", "q": "quiet", "X": "extra-info", "z": "preregister"} {
		u.BoolP(name, short, false, "")
	}
	for _, absent := range []struct{ short, name, reason string }{
		{"a", "accelerator", noGPU}, {"L", "device-level", noGPU}, {"F", "device-window", noGPU}, {"Y", "device-channel", noGPU},
		{"g", "daemon-local", noDaemon}, {"G", "daemon-remote", noDaemon},
		{"K", "mad-port", "there is no MAD set-up: name the server's host"},
	} {
		u.FuncP(absent.name, absent.short, "", only(absent.reason))
	}
	u.VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
	f.AddFlagSet(u)
}

// An absentError says that a flag is good for ucx_perftest, but asks for what
// uct_perf lacks.
type absentError string

func (e absentError) Error() string { return string(e) }

// only returns the action of a flag that ucx_perftest has more values for.
func only(reason string, words ...string) func(string) error {
	return func(text string) error {
		if _, err := oneOf(words...)(text); err != nil {
			return absentError(reason)
		}
		return nil
	}
}

// errorModes are what may follow -e, joined to it or not.
var errorModes = []string{"none", "peer", "failover"}

// parseFlags is f.Parse, for two spellings that pflag would read as something
// else: -e with its mode, and a long flag with one dash, as Go's tools take them.
func parseFlags(f *pflag.FlagSet, args []string) error {
	var plain []string
	for i, arg := range args {
		name, _, _ := strings.Cut(strings.TrimPrefix(arg, "-"), "=")
		switch isFlag := strings.HasPrefix(arg, "-"); {
		case i > 0 && args[i-1] == "-e" && slices.Contains(errorModes, arg):
		case isFlag && strings.HasPrefix(name, "e") && slices.Contains(errorModes, name[1:]):
		case isFlag && (f.Lookup(name) != nil || name == "help"):
			plain = append(plain, "-"+arg)
		default:
			plain = append(plain, arg)
		}
	}
	return f.Parse(plain)
}
