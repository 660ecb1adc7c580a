//go:build race

package buffer_test

// thinning makes the property tests take a tenth of their trials. They do one thing at a time, so the detector only slows them.
const thinning = 10
