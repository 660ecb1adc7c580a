//go:build race

package buffer_test

// thinning makes the property test take every fourth trial. It does one thing at a time, so the detector only slows it.
const thinning = 4
