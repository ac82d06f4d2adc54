package main

import (
	"errors"
	"runtime"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/cuda"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

// A machine is all that uct_info prints.
type machine struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	// LockedMemory is nil where there is no limit.
	LockedMemory *uint64     `json:"locked_memory_limit"`
	Transports   []transport `json:"transports"`
	// GPUs is nil if one transport was asked for.
	GPUs *gpus `json:"cuda,omitempty"`
}

type gpus struct {
	Unusable string `json:"unusable,omitempty"`
	Devices  []gpu  `json:"devices"`
}

type gpu struct {
	Index  int    `json:"index"`
	Name   string `json:"name"`
	Bus    string `json:"bus"`
	Memory int    `json:"memory"`
	Driver string `json:"cuda_version"`
}

func surveyGPUs() *gpus {
	found := &gpus{Devices: []gpu{}}
	devices, err := cuda.Devices()
	if err != nil {
		found.Unusable = err.Error()
	}
	for _, d := range devices {
		found.Devices = append(found.Devices, gpu(d))
	}
	return found
}

type transport struct {
	Name     string   `json:"name"`
	Unusable string   `json:"unusable,omitempty"`
	Devices  []device `json:"devices"`
}

type device struct {
	Name        string     `json:"name"`
	Description string     `json:"description"`
	Model       bool       `json:"model"`
	Gbps        float64    `json:"gbps,omitempty"`
	NUMANode    *int       `json:"numa_node,omitempty"`
	Unusable    string     `json:"unusable,omitempty"`
	Abilities   *abilities `json:"attributes,omitempty"`
}

type abilities struct {
	Am                  limits   `json:"am"`
	Put                 limits   `json:"put"`
	Get                 limits   `json:"get"`
	MaxAmHeader         int      `json:"max_am_header"`
	Atomic32            []string `json:"atomic32"`
	Atomic64            []string `json:"atomic64"`
	CPUAtomics          bool     `json:"cpu_atomics"`
	ConnectToInterface  bool     `json:"connect_to_interface"`
	NeedsTargetProgress bool     `json:"needs_target_progress"`
	PeerTimeout         float64  `json:"peer_timeout_sec"`
	// TagOffload is nil on a transport that never has it.
	TagOffload *tagOffload `json:"tag_offload,omitempty"`
}

type tagOffload struct {
	Unusable      string `json:"unusable,omitempty"`
	Eager         limits `json:"eager"`
	MaxRendezvous int    `json:"max_rendezvous"`
	MaxReceives   int    `json:"max_receives"`
}

type limits struct {
	MaxShort int `json:"max_short"`
	MaxBcopy int `json:"max_bcopy"`
	MaxZcopy int `json:"max_zcopy"`
	MaxIOV   int `json:"max_iov"`
}

func survey(chosen []uct.Transport) machine {
	m := machine{Version: "(unknown)", Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		m.Version = info.Main.Version
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
		m.LockedMemory = &limit.Cur
	}
	for _, t := range chosen {
		m.Transports = append(m.Transports, surveyTransport(t))
	}
	return m
}

func surveyTransport(t uct.Transport) transport {
	found := transport{Name: t.Name(), Devices: []device{}}
	devices, err := catalog.Devices(t)
	if err != nil {
		found.Unusable = err.Error()
	}
	for _, d := range devices {
		entry := device{Name: d.Name, Description: d.Description, Model: d.Model}
		if !d.Model { // whose figures are made up
			entry.Gbps = d.Gbps
		}
		if d.HasNUMANode && !d.Model {
			entry.NUMANode = &d.NUMANode
		}
		err := d.Unusable
		if err == nil && !catalog.OnlyByName(t) {
			entry.Abilities, err = surveyDevice(t, d.Name)
		}
		if err != nil {
			entry.Unusable = err.Error()
		}
		found.Devices = append(found.Devices, entry)
	}
	return found
}

func surveyDevice(t uct.Transport, device string) (*abilities, error) {
	a, err := try(t, device)
	if err != nil {
		return nil, err
	}
	return &abilities{
		Am: limits(a.Am), Put: limits(a.Put), Get: limits(a.Get), MaxAmHeader: a.MaxAmHeader,
		Atomic32: atomicNames(a.Atomic32), Atomic64: atomicNames(a.Atomic64), CPUAtomics: a.CPUAtomics,
		ConnectToInterface: a.ConnectToInterface, NeedsTargetProgress: a.NeedsTargetProgress,
		PeerTimeout: a.PeerTimeout.Seconds(), TagOffload: surveyTags(t, device),
	}, nil
}

func surveyTags(t uct.Transport, device string) *tagOffload {
	offloading, err := catalog.WithTagOffload(t)
	if err != nil {
		return nil
	}
	a, err := try(offloading, device)
	if err != nil {
		return &tagOffload{Unusable: err.Error()}
	}
	return &tagOffload{Eager: limits(a.Tag.Limits), MaxRendezvous: a.Tag.MaxRendezvous, MaxReceives: a.Tag.MaxReceives}
}

// try opens an interface, since nothing less shows that a device works.
func try(t uct.Transport, device string) (none uct.Attributes, err error) {
	domain, err := t.Open(device)
	if err != nil {
		return none, err
	}
	defer func() { err = errors.Join(err, domain.Close()) }()
	worker, err := uct.NewWorker()
	if err != nil {
		return none, err
	}
	defer func() { err = errors.Join(err, worker.Close()) }()
	iface, err := domain.OpenInterface(worker, uct.InterfaceConfig{})
	if err != nil {
		return none, err
	}
	return iface.Attributes(), nil
}

func atomicNames(set uct.AtomicSet) []string {
	names := []string{}
	for op := range uct.NumAtomicOps {
		if set.Has(op) {
			names = append(names, op.String())
		}
	}
	return names
}
