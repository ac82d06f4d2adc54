package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// The kernel's commands.
const (
	cmdCreateID     = 0
	cmdResolveRoute = 4
	cmdConnect      = 6
	cmdListen       = 7
	cmdAccept       = 8
	cmdReject       = 9
	cmdDisconnect   = 10
	cmdInitQPAttr   = 11
	cmdGetEvent     = 12
	cmdSetOption    = 14
	cmdMigrateID    = 18
	cmdQuery        = 19
	cmdBind         = 20
	cmdResolveAddr  = 21
)

// The kernel's events.
const (
	eventAddrResolved    = 0
	eventRouteResolved   = 2
	eventConnectRequest  = 4
	eventConnectResponse = 5
	eventRejected        = 8
	eventEstablished     = 9
	eventDisconnected    = 10
	eventDeviceRemoval   = 11
	eventAddrChange      = 14
)

// What cmdQuery can ask for.
const (
	queryAddr = iota
	queryPath
	queryGID
)

// option is a level and a name for cmdSetOption.
type option struct{ level, name uint32 }

var (
	optionTOS        = option{0, 0}
	optionOneFamily  = option{0, 2}
	optionAckTimeout = option{0, 3}
	optionPath       = option{1, 1}
)

// anyUID stands for our name for an id. The kernel drops the events of an id
// whose name is 0.
const anyUID = 1

// id is the kernel's counterpart of a socket. Each has a file of its own, so
// that its events need no routing, and closing the file destroys it.
type id struct {
	file   *file
	handle uint32
}

// openID returns an id with its file, and no handle yet.
func openID() (*id, error) {
	f, err := openFile()
	return &id{file: f}, err
}

func newID() (*id, error) {
	const portSpaceTCP, qpTypeRC = 0x106, 2
	i, err := openID()
	if err != nil {
		return nil, err
	}
	req := abi.CMCreateID{UID: anyUID, PS: portSpaceTCP, QPType: qpTypeRC}
	resp, err := ask[abi.CMCreateIDResp](i, cmdCreateID, &req, &req.Response)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create a connection id: %w", err), i.file.Close())
	}
	i.handle = resp.ID
	return i, nil
}

// adopt moves the id of a connection request from the listener's file to its own.
func (i *id) adopt(handle uint32) (*id, error) {
	child, err := openID()
	if err != nil {
		return nil, errors.Join(err, i.discard(handle))
	}
	child.handle = handle
	err = i.file.Control(func(fd int) error {
		req := abi.CMMigrateID{ID: handle, FD: uint32(fd)}
		_, err := ask[abi.CMMigrateResp](child, cmdMigrateID, &req, &req.Response)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, child.file.Close(), i.discard(handle))
	}
	return child, nil
}

// discard destroys an id that is in this one's file, which refuses its peer.
func (i *id) discard(handle uint32) error {
	const cmdDestroyID = 1
	req := abi.CMDestroyID{ID: handle}
	_, err := ask[abi.CMDestroyIDResp](i, cmdDestroyID, &req, &req.Response)
	return err
}

func write(fd int, command uint32, req []byte, respSize int) error {
	hdr := abi.CMCmdHdr{Cmd: command, In: uint16(len(req)), Out: uint16(respSize)}
	return writeCommand(fd, append(abi.Bytes(&hdr), req...))
}

// send runs a command that has no response.
func send[Req any](i *id, command uint32, req *Req) error {
	return i.file.Control(func(fd int) error { return write(fd, command, abi.Bytes(req), 0) })
}

// lend stores b's address in a field of a request, and keeps b in place until
// the function returned is called.
func lend(b []byte, field *uint64) (done func()) {
	var pin runtime.Pinner
	pin.Pin(&b[0])
	*field = mem.Addr(b)
	return pin.Unpin
}

// ask runs a command. respField is the field of req for the response's address.
func ask[Resp, Req any](i *id, command uint32, req *Req, respField *uint64) (*Resp, error) {
	resp := new(Resp)
	defer lend(abi.Bytes(resp), respField)()
	return resp, i.file.Control(func(fd int) error { return write(fd, command, abi.Bytes(req), abi.Size[Resp]()) })
}

func query[Resp any](i *id, what uint32) (*Resp, error) {
	req := abi.CMQuery{ID: i.handle, Option: what}
	return ask[Resp](i, cmdQuery, &req, &req.Response)
}

func (i *id) setOption(o option, value []byte) error {
	req := abi.CMSetOption{ID: i.handle, Level: o.level, Optname: o.name, Optlen: uint32(len(value))}
	defer lend(value, &req.Optval)()
	return send(i, cmdSetOption, &req)
}

// nextEvent waits for an event that matters to a connection.
func (i *id) nextEvent(ctx context.Context) (*abi.CMEventResp, error) {
	var req abi.CMGetEvent
	event := new(abi.CMEventResp)
	defer lend(abi.Bytes(event), &req.Response)()
	for {
		err := i.file.Wait(ctx, func(fd int) error { return write(fd, cmdGetEvent, abi.Bytes(&req), abi.Size[abi.CMEventResp]()) })
		if err != nil || event.Event != eventAddrChange {
			return event, err
		}
	}
}

// await waits for the next event, and makes an error of any but the one wanted.
func (i *id) await(ctx context.Context, want uint32) (*abi.CMEventResp, error) {
	event, err := i.nextEvent(ctx)
	if err == nil && event.Event != want {
		err = eventError(event)
	}
	return event, err
}
