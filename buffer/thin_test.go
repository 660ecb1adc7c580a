//go:build race || cuda

package buffer_test

// thinning makes the property tests take a quarter of their trials. They do one thing at a time, so the detector and the
// simulated driver only slow them.
const thinning = 4
