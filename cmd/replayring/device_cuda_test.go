//go:build cuda

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/testing/texttest"
)

// onSimulator skips the test on a real driver, and lets the servers that it starts choose their own device.
func onSimulator(t *testing.T) {
	t.Helper()
	if !strings.Contains(os.Getenv("LD_LIBRARY_PATH"), "cudasim") {
		t.Skip("needs the simulated driver")
	}
	unsetenv(t, "REPLAYRING_DEVICE")
}

func (p *process) hasLoadedDriver() bool {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.cmd.Process.Pid))
	if err != nil {
		p.t.Fatal(err)
	}
	return strings.Contains(string(maps), "libcuda")
}

func TestTheDriverIsLoadedOnlyWhenATableAsksForAGPU(t *testing.T) {
	onSimulator(t)
	p := start(t)
	p.want(201, "PUT /v1/tables/a", tableWithNoDevice, `"device":"cpu"`)
	if p.hasLoadedDriver() {
		t.Error("a server on the host has loaded the driver")
	}
	p.want(201, "PUT /v1/tables/b", tableOnGPU, `"device":"cuda:0"`)
	if !p.hasLoadedDriver() {
		t.Error("a table is on the GPU with no driver")
	}
}

func TestAutoTakesAUsableGPUAndSaysSo(t *testing.T) {
	onSimulator(t)
	t.Setenv("REPLAYRING_GPU_WAIT", "yield")
	p := start(t, "--device=auto")
	p.want(201, "PUT /v1/tables/a", tableWithNoDevice, `"device":"cuda:0"`)
	texttest.WantWords(t, p.log.String(), `"msg":"chose a device","device":"cuda:0"`, `"model":"simulated driver`, `"wait":"yield"`)
}

func TestAnUnusableGPUIsRefusedWithTheCauseAndTheWayForward(t *testing.T) {
	onSimulator(t)
	for trouble, words := range map[string][]string{
		"old-driver":       {"too old", "CUDA 11.4", "Install driver 525"},
		"no-gpu":           {"no GPU is visible", "CUDA_VISIBLE_DEVICES", "CUDA_ERROR_NO_DEVICE"},
		"mismatch":         {"kernel module", "reboot", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"},
		"old-gpu":          {"compute capability 6", "V100"},
		"no-ptx-compiler":  {"libnvidia-ptxjitcompiler", "install it", "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"},
		"full":             {"memory is full", "nvidia-smi", "CUDA_ERROR_OUT_OF_MEMORY"},
		"exclusive-taken":  {"exclusive compute mode", "--compute-mode=DEFAULT", "CUDA_ERROR_DEVICE_UNAVAILABLE"},
		"prohibited":       {"prohibits", "--compute-mode=DEFAULT", "CUDA_ERROR_UNKNOWN"},
		"wrong-gather":     {"computes wrongly", "of gather", "another GPU"},
		"wrong-scatter":    {"computes wrongly", "of scatter"},
		"wrong-draw":       {"computes wrongly", "of a draw is"},
		"wrong-walk":       {"computes wrongly", "n-step transitions"},
		"wrong-map":        {"computes wrongly", "division"},
		"wrong-reduce":     {"computes wrongly", "sum"},
		"wrong-matmul":     {"computes wrongly", "matrices"},
		"wrong-match":      {"computes wrongly", "comparison of frames"},
		"wrong-conversion": {"computes wrongly", "conversion"},
		"wrong-discount":   {"computes wrongly", "discounted sum"},
	} {
		t.Run(trouble, func(t *testing.T) {
			t.Setenv("CUDASIM_TROUBLE", trouble)
			wantRefusal(t, words...)
		})
	}
	// A file that cannot be loaded ends the search, so this also holds on a machine that has a driver.
	t.Run("no driver", func(t *testing.T) {
		t.Setenv("LD_LIBRARY_PATH", filepath.Dir(texttest.WriteFile(t, "libcuda.so.1", "")))
		wantRefusal(t, "no NVIDIA driver", "libcuda.so.1", "install driver 525", "--gpus")
	})
}

// wantRefusal checks that cuda fails, that auto stays on the host, and that a table cannot have the GPU, each in these words.
func wantRefusal(t *testing.T, words ...string) {
	launch(t, "--device=cuda").wantExit(false, words...)
	p := start(t, "--device=auto")
	texttest.WantWords(t, p.log.String(), append(words, `"msg":"chose a device","device":"cpu"`)...)
	p.want(422, "PUT /v1/tables/b", tableOnGPU, words...)
	p.want(201, "PUT /v1/tables/a", tableWithNoDevice, `"device":"cpu"`)
	p.want(200, "GET /readyz", "")
}

func TestTakingAnExclusiveGPUWarnsOfTheTrainer(t *testing.T) {
	onSimulator(t)
	t.Setenv("CUDASIM_TROUBLE", "exclusive")
	texttest.WantWords(t, start(t, "--device=cuda").log.String(), `"level":"WARN"`, "exclusive compute mode")
}

func TestDataFromAGPUOpensOnAnyDevice(t *testing.T) {
	onSimulator(t)
	dir := t.TempDir()
	p := start(t, "--data-dir", dir, "--device=cuda")
	for name, definition := range map[string]string{"follows": tableWithNoDevice, "own": tableOnGPU} {
		p.want(201, "PUT /v1/tables/"+name, definition, `"device":"cuda:0"`)
		p.want(200, "POST /v1/tables/"+name+"/append", `{"x": 7}`)
	}
	for _, c := range []struct{ trouble, own string }{{"", "cuda:0"}, {"no-gpu", "cpu"}, {"", "cuda:0"}} {
		p.kill()
		t.Setenv("CUDASIM_TROUBLE", c.trouble)
		p = start(t, "--data-dir", dir)
		for name, device := range map[string]string{"follows": "cpu", "own": c.own} {
			p.want(200, "GET /v1/tables/"+name, "", `"device":"`+device+`"`)
			p.want(200, "POST /v1/tables/"+name+"/sample?n=1", "", `"x":[7]`)
		}
	}
}

func TestAConfiguredGPUThatCannotBeUsedIsBlamedOnTheFile(t *testing.T) {
	onSimulator(t)
	flags := []string{"--data-dir", t.TempDir(), "--config", texttest.WriteFile(t, "server.yaml", "tables:\n  t: "+tableOnGPU)}
	start(t, flags...).kill()
	t.Setenv("CUDASIM_TROUBLE", "no-gpu")
	launch(t, flags...).wantExit(false, "server.yaml: line 2", "no GPU is visible")
}
