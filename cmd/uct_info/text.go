package main

import (
	"fmt"
	"strings"
)

func (m machine) String() string {
	locked := "unlimited"
	if m.LockedMemory != nil {
		locked = byteCount(int(*m.LockedMemory))
	}
	text := fmt.Sprintf("gouct %s, %s, %s; locked memory: %s\n", m.Version, m.Go, m.Platform, locked)
	for _, t := range m.Transports {
		if t.Unusable != "" {
			text += "\n" + t.Name + "\n" + field("unusable", t.Unusable)
		}
		for _, d := range t.Devices {
			text += fmt.Sprintf("\n%s/%s\n%v", t.Name, d.Name, d)
		}
	}
	return text + m.GPUs.String()
}

func (g *gpus) String() (text string) {
	if g == nil {
		return ""
	}
	if g.Unusable != "" {
		text = "\ncuda\n" + field("unusable", g.Unusable)
	}
	for _, d := range g.Devices {
		text += fmt.Sprintf("\ncuda/%d\n", d.Index) + field("device", d.Name+" at "+d.Bus) +
			field("memory", fmt.Sprintf("%d MiB", d.Memory>>20)) + field("driver", "for CUDA "+d.Driver)
	}
	return text
}

func field(name, value string) string {
	if value == "" {
		return ""
	}
	return fmt.Sprintf("  %-16s %s\n", name+":", value)
}

func (d device) String() string {
	text := field("device", d.Description)
	if d.Gbps > 0 {
		text += field("link", fmt.Sprintf("%g Gb/s", d.Gbps))
	}
	if d.NUMANode != nil {
		text += field("NUMA node", fmt.Sprint(*d.NUMANode))
	}
	if d.Model {
		text += field("model", "software, opened only by name; its timings say nothing about a card's")
	}
	switch {
	case d.Unusable != "":
		return text + field("unusable", d.Unusable)
	case d.Abilities == nil:
		return text + field("limits", "not read: opening it would attach a program to the interface")
	}
	return text + d.Abilities.String()
}

func (a *abilities) String() string {
	am := a.Am.String()
	if a.Am.MaxZcopy > 0 {
		am += ", its header " + byteCount(a.MaxAmHeader)
	}
	text := field("am", am) + field("put", a.Put.String()) + field("get", a.Get.String()) +
		field("atomic 32", strings.Join(a.Atomic32, ", ")) + field("atomic 64", strings.Join(a.Atomic64, ", "))
	if len(a.Atomic64)+len(a.Atomic32) > 0 {
		text += field("atomic against", either(a.CPUAtomics, "each other and the target's CPU", "each other only"))
	}
	text += field("connects to", either(a.ConnectToInterface, "an interface or an endpoint", "an endpoint")) +
		field("target", either(a.NeedsTargetProgress, "must make progress", "need not make progress"))
	if a.TagOffload != nil {
		text += field("tag offload", a.TagOffload.String())
	}
	if a.PeerTimeout > 0 {
		text += field("peer timeout", fmt.Sprintf("%.3g s", a.PeerTimeout))
	}
	return text
}

func (t *tagOffload) String() string {
	if t.Unusable != "" {
		return "unusable: " + t.Unusable
	}
	return fmt.Sprintf("%d receives; %v; rendezvous %s", t.MaxReceives, t.Eager, byteCount(t.MaxRendezvous))
}

func (l limits) String() string {
	var forms []string
	if l.MaxShort > 0 {
		forms = append(forms, "short "+byteCount(l.MaxShort))
	}
	if l.MaxBcopy > 0 {
		forms = append(forms, "bcopy "+byteCount(l.MaxBcopy))
	}
	if l.MaxZcopy > 0 {
		forms = append(forms, fmt.Sprintf("zcopy %s in %d iov", byteCount(l.MaxZcopy), l.MaxIOV))
	}
	return strings.Join(forms, ", ")
}

func either(first bool, a, b string) string {
	if first {
		return a
	}
	return b
}

// byteCount is exact: it uses a larger unit only where that divides n.
func byteCount(n int) string {
	if n >= 1<<50 {
		return "unlimited"
	}
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for n != 0 && n%1024 == 0 {
		n, units = n/1024, units[1:]
	}
	return fmt.Sprintf("%d %s", n, units[0])
}
