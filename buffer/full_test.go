//go:build !race && !cuda

package buffer_test

const thinning = 1
