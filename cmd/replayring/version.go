package main

import "runtime"

// version is also the Python package's __version__, which a test holds equal.
const version = "0.1.0"

type versionCommand struct{ formatFlag }

// Run prints the version of this program, and why it has no GPU support if it has none.
func (c *versionCommand) Run() error {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	data := map[string]string{"version": version, "build": build, "platform": platform, "go": runtime.Version()}
	a := answer{data: data}
	a.addf("replayring %s (%s build, %s, %s)", version, build, platform, runtime.Version())
	if whyNoGPU != "" {
		data["no_gpu"] = whyNoGPU
		a.addf("No GPU support: %s.", whyNoGPU)
	}
	return c.print(a, nil)
}
