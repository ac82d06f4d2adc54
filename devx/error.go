package devx

import (
	"cmp"
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/ucs"
)

var errClosed = fmt.Errorf("devx: %w", ucs.ErrClosed)

func invalid(format string, args ...any) error {
	return fmt.Errorf("devx: %w: %s", ucs.ErrInvalid, fmt.Sprintf(format, args...))
}

// Error is a step that the driver or the firmware refused.
type Error struct {
	// Step is a firmware command, such as "CREATE_QP", or a request to the
	// driver, such as "allocate UAR".
	Step string
	// Status is the firmware's verdict, or 0 if it gave none.
	Status Status
	// Syndrome identifies the firmware's check that failed. The vendor can look
	// it up.
	Syndrome uint32
	// Err is the driver's error, which wraps an errno.
	Err error
}

func (e *Error) Error() string {
	if e.Status == 0 {
		return fmt.Sprintf("devx: %s: %v", e.Step, e.Err)
	}
	return fmt.Sprintf("devx: %s: %v: %v (status %#x, syndrome %#x)", e.Step, e.Err, e.Status, uint8(e.Status), e.Syndrome)
}

func (e *Error) Unwrap() error { return e.Err }

// stepError wraps a driver's error, if there is one.
func stepError(step string, err error) error {
	if err == nil {
		return nil
	}
	return &Error{Step: step, Err: err}
}

// commandError wraps a driver's error, if there is one, with what the firmware
// left in out.
func commandError(in, out []byte, err error) error {
	if err == nil {
		return nil
	}
	reply := mlx5ifc.MboxOut(out)
	return &Error{
		Step:     mlx5ifc.OpNames[mlx5ifc.MboxIn(in).Opcode().Get()],
		Status:   Status(reply.Status().Get()),
		Syndrome: reply.Syndrome().Get(),
		Err:      err,
	}
}

// Status is the firmware's reason for refusing a command.
type Status uint8

var statusText = map[Status]string{
	mlx5ifc.StatusOk:             "success",
	mlx5ifc.StatusIntErr:         "internal firmware error",
	mlx5ifc.StatusBadOpErr:       "unsupported command",
	mlx5ifc.StatusBadParamErr:    "bad parameter",
	mlx5ifc.StatusBadSysStateErr: "device not in a usable state",
	mlx5ifc.StatusBadResErr:      "no such object",
	mlx5ifc.StatusResBusy:        "object in use",
	mlx5ifc.StatusNotReady:       "firmware not ready",
	mlx5ifc.StatusLimErr:         "device limit exceeded",
	mlx5ifc.StatusBadResStateErr: "object in the wrong state",
	mlx5ifc.StatusIxErr:          "index out of range",
	mlx5ifc.StatusNoResErr:       "device out of resources",
	mlx5ifc.StatusBadQPStateErr:  "queue pair in the wrong state",
	mlx5ifc.StatusBadInpLenErr:   "bad input length",
	mlx5ifc.StatusBadOutpLenErr:  "bad output length",
}

func (s Status) String() string { return cmp.Or(statusText[s], "unknown status") }
