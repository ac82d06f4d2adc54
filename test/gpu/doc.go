// Package gpu tests transfers of GPU memory between processes.
//
// With the build tag gpu, the tests run on GPU 0. Without it they run on a stand-in made of
// host memory, which checks the protocols of ucp and ucx and says nothing about CUDA.
package gpu
