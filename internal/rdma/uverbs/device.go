// Package uverbs speaks Linux's user-space RDMA interface: it finds devices in
// sysfs and sends commands to /dev/infiniband by ioctl. It knows no driver's
// private formats, which pass through as bytes, and keeps no record of the
// objects that it makes.
package uverbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Device is an RDMA device as sysfs describes it.
type Device struct {
	Name   string // such as "mlx5_0"
	Driver string // such as "mlx5" or "rxe"
	Node   string // such as "/dev/infiniband/uverbs0"
	ABI    int    // the version of the driver's private formats
	GUID   uint64
	Err    error // why the device cannot be opened, if that is known already

	sysfs string
}

// List returns the machine's RDMA devices by name. A fault in one device is
// reported in its Err.
func List() ([]Device, error) { return listIn("/") }

// listIn is [List] with /sys and /dev under another root.
func listIn(root string) ([]Device, error) {
	class := filepath.Join(root, "sys/class/infiniband")
	entries, err := os.ReadDir(class)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("list RDMA devices: %w", err)
	}
	nodes := verbsNodes(root)
	devices := make([]Device, len(entries))
	for i, e := range entries {
		d := &devices[i]
		d.Name, d.sysfs = e.Name(), filepath.Join(class, e.Name())
		d.Driver = driverName(d.sysfs)
		if err := d.describe(root, nodes[d.Name]); err != nil {
			d.Err = fmt.Errorf("%s: %w", d.Name, err)
		}
	}
	return devices, nil
}

// Find returns the device of that name, in any case if that is unambiguous.
func Find(name string) (Device, error) {
	devices, err := List()
	if err != nil {
		return Device{}, err
	}
	var names []string
	var alike []Device
	for _, d := range devices {
		if d.Name == name {
			return d, nil
		} else if strings.EqualFold(d.Name, name) {
			alike = append(alike, d)
		}
		names = append(names, d.Name)
	}
	if len(alike) == 1 {
		return alike[0], nil
	}
	return Device{}, fmt.Errorf("%w %q; this machine has %v", ErrNoDevice, name, names)
}

// verbsNodes maps device names to their sysfs directories in infiniband_verbs.
func verbsNodes(root string) map[string]string {
	class := filepath.Join(root, "sys/class/infiniband_verbs")
	entries, _ := os.ReadDir(class) // each device reports its own missing node
	nodes := map[string]string{}
	for _, e := range entries {
		if name, err := readAttr(class, e.Name(), "ibdev"); err == nil {
			nodes[name] = filepath.Join(class, e.Name())
		}
	}
	return nodes
}

func (d *Device) describe(root, node string) error {
	if node == "" {
		return fmt.Errorf("%w: the kernel offers no user access to the device; run modprobe ib_uverbs", errors.ErrUnsupported)
	}
	d.Node = filepath.Join(root, "dev/infiniband", filepath.Base(node))
	if _, err := os.Stat(d.Node); err != nil {
		return explainOpen(err)
	}
	guid, err := readAttr(d.sysfs, "node_guid")
	if err != nil {
		return err
	}
	d.GUID, err = strconv.ParseUint(strings.ReplaceAll(guid, ":", ""), 16, 64)
	if err != nil {
		return fmt.Errorf("read node_guid: %w", err)
	}
	version, err := readAttr(node, "abi_version")
	if err != nil {
		return err
	}
	d.ABI, err = strconv.Atoi(version)
	if err != nil {
		return fmt.Errorf("read abi_version: %w", err)
	}
	return nil
}

// driverName does not go by the device's name, which an administrator chooses.
func driverName(dir string) string {
	if _, err := readAttr(dir, "parent"); err == nil {
		return "rxe" // only Soft-RoCE has this attribute
	}
	desc, _ := readAttr(dir, "node_desc")
	if strings.HasPrefix(desc, "Software iWARP") {
		return "siw" // like rxe, it may hang off another driver's network card
	}
	link, err := os.Readlink(filepath.Join(dir, "device/driver"))
	if err != nil {
		return "unknown"
	}
	name, _, _ := strings.Cut(filepath.Base(link), "_core") // mlx5_core, mlx5_core.sf
	return name
}

func readAttr(path ...string) (string, error) {
	b, err := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(b)), err
}
