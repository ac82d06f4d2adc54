package devx

// OpenInMode is OpenKernel on other drivers.
func OpenInMode(mode Mode, open func(devx bool) (Driver, error)) (*Device, error) {
	return opener(open).inMode(mode)
}
