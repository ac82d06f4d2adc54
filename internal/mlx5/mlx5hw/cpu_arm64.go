package mlx5hw

const canPost = true

// toDeviceBarrier makes earlier stores visible to the device before later ones.
func toDeviceBarrier()

// fromDeviceBarrier finishes earlier loads before later loads and stores.
func fromDeviceBarrier()
