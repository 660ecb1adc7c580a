//go:build race || cuda || quick

package store

// thinning makes the sweeps take every seventh case. They do one thing at a time, so the detector and the
// simulated driver only slow them. The tag quick is for CI.
const thinning = 7
