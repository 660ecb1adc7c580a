//go:build !race

package buffer_test

const thinning = 1
