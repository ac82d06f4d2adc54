// Package vfiouser serves one PCI function to a virtual machine over the
// vfio-user protocol, as QEMU's vfio-user-pci device speaks it. The function has
// one BAR, all of it trapped, and MSI-X; the machine's memory must be shared.
package vfiouser
