package abi

// The bits of ModifyQP.AttrMask, and the sets that changes of state require.
const (
	MaskState           = 1 << 0
	MaskAccess          = 1 << 3
	MaskPkeyIndex       = 1 << 4
	MaskPort            = 1 << 5
	MaskQKey            = 1 << 6
	MaskRoute           = 1 << 7
	MaskMTU             = 1 << 8
	MaskAckTimeout      = 1 << 9
	MaskRetries         = 1 << 10
	MaskRNRRetries      = 1 << 11
	MaskRecvPSN         = 1 << 12
	MaskRequesterDepth  = 1 << 13
	MaskAltPath         = 1 << 14
	MaskRNRTimer        = 1 << 15
	MaskSendPSN         = 1 << 16
	MaskResponderDepth  = 1 << 17
	MaskMigrationState  = 1 << 18
	MaskDestQPN         = 1 << 20
	MaskConnectedInit   = MaskPkeyIndex | MaskPort | MaskAccess
	MaskConnectedRecv   = MaskPkeyIndex | MaskRoute | MaskMTU | MaskDestQPN | MaskRecvPSN
	MaskReliableRecv    = MaskConnectedRecv | MaskResponderDepth | MaskRNRTimer
	MaskReliableSend    = MaskSendPSN | MaskAckTimeout | MaskRetries | MaskRNRRetries | MaskRequesterDepth
	MaskDatagramInit    = MaskPkeyIndex | MaskPort | MaskQKey
	MaskXRCResponderAck = MaskSendPSN | MaskAckTimeout
)
