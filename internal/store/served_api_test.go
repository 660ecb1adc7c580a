package store_test

import (
	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/store"
)

func init() {
	store.NewHandler = func(engine *graph.Engine, s *store.Store) store.Handler {
		handler := api.New(api.Config{Engine: engine, NoSharedMemory: true})
		handler.Start(nil, s)
		return handler
	}
}
