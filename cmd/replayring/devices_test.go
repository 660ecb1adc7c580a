package main

import (
	"log/slog"
	"testing"

	"github.com/replayring/replayring/internal/testing/texttest"
)

const (
	tableWithNoDevice = `{"capacity": 4, "fields": {"x": {"dtype": "int8"}}}`
	tableOnGPU        = `{"capacity": 4, "fields": {"x": {"dtype": "int8"}}, "device": "cuda"}`
)

func TestAServerWithoutGPUSupportSaysWhy(t *testing.T) {
	if build != "cpu" {
		t.Skip("this build has GPU support")
	}
	var log output
	r := runInProcess(t, newTestServer(t, slog.New(slog.NewTextHandler(&log, nil)), "--device=auto"))
	r.want(201, "PUT /v1/tables/a", tableWithNoDevice, `"device":"cpu"`)
	r.want(422, "PUT /v1/tables/b", tableOnGPU, "no GPU support", "pip install")
	texttest.WantWords(t, log.String(), `msg="chose a device" device=cpu`, "no GPU support")
	launch(t, "--device=cuda").wantExit(false, "no GPU support", "pip install")
}
