package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/pprof"
	"strconv"

	"github.com/gouct/gouct/internal/cpu/affinity"
	"github.com/gouct/gouct/test/internal/bench"
	"github.com/gouct/gouct/test/sidebyside/internal/workload"
)

// With workloadVariable set to an order, this program is one side of a workload.
// It then behaves as the perf programs do: its arguments are -c CPU and, on the
// client, the server's host, and the client prints CSV.
const workloadVariable = "SIDEBYSIDE_WORKLOAD"

const controlPort = "13337"

type order struct {
	workload.Job
	// Profile, if set, is the start of the name of a CPU profile to write.
	Profile string
}

func (o order) program() (program, error) {
	path, err := os.Executable()
	if err != nil {
		return program{}, err
	}
	text, err := json.Marshal(o)
	return program{path: path, env: []string{workloadVariable + "=" + string(text)}}, err
}

func beWorkload(text string, args []string) error {
	var o order
	if err := json.Unmarshal([]byte(text), &o); err != nil || len(args) < 2 || !bench.IsInside() {
		return fmt.Errorf("%s is only for the survey to set", workloadVariable)
	}
	cpu, err := strconv.Atoi(args[1])
	if err == nil {
		err = affinity.Pin([]int{cpu})
	}
	switch {
	case err != nil:
		return err
	case len(args) > 2:
		return o.profiled(".client", func() error { return o.beClient(args[2]) })
	}
	return o.profiled(".server", o.beServer)
}

func (o order) profiled(suffix string, run func() error) error {
	if o.Profile == "" {
		return run()
	}
	file, err := os.Create(o.Profile + suffix)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		err = run()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}

func (o order) beServer() error {
	listener, err := net.Listen("tcp4", ":"+controlPort)
	if err != nil {
		return err
	}
	conn, err := listener.Accept()
	if err = errors.Join(err, listener.Close()); err != nil {
		return err
	}
	return errors.Join(workload.Serve(conn, o.Job), conn.Close())
}

func (o order) beClient(host string) error {
	conn, err := net.Dial("tcp", net.JoinHostPort(host, controlPort))
	if err != nil {
		return err
	}
	times, err := workload.Run(conn, o.Job)
	fmt.Println("size,overall_lat,overall_mr")
	for i, ns := range times {
		fmt.Printf("%d,%.3f,%.0f\n", o.Sizes[i], ns/1000, 1e9/ns)
	}
	return errors.Join(err, conn.Close())
}
