//go:build !race && !cuda && !quick

package store

const thinning = 1
