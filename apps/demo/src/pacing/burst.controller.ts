import { randomUUID } from 'node:crypto';
import { Controller, ParseBoolPipe, Post, Query, Req } from '@nestjs/common';
import type { Request } from 'express';
import { Crowd } from '../crowd';
import type { Call } from './calls.controller';

const CALLS = 10;

/** Each burst has an account of its own at the provider, so that no other burst uses up its limit. */
@Controller('burst')
export class BurstController {
  constructor(private readonly crowd: Crowd) {}

  @Post()
  async burst(
    @Query('paced', ParseBoolPipe) paced: boolean,
    @Req() { socket }: Request,
  ): Promise<{ calls: Call[] }> {
    const path = `/accounts/${randomUUID()}/${paced ? 'call' : 'call-unpaced'}`;
    return { calls: await this.crowd.send<Call>(socket, path, CALLS) };
  }
}
