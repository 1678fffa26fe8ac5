import { type ArgumentMetadata, BadRequestException, type PipeTransform, Query } from '@nestjs/common';

export class WholeNumberPipe implements PipeTransform<unknown, number> {
  constructor(private readonly range: { min: number; max: number; otherwise: number }) {}

  transform(value: unknown, { data: name }: ArgumentMetadata): number {
    const { min, max, otherwise } = this.range;
    if (value === undefined) return otherwise;
    const number = typeof value === 'string' && /^\s*\d+\s*$/.test(value) ? Number(value) : NaN;
    if (number >= min && number <= max) return number;
    throw new BadRequestException(`${name} must be a whole number from ${min} to ${max}`);
  }
}

/** `?hold=MS`: how long a route pretends to work, so that a second request can meet its lock. */
export const Hold = (): ParameterDecorator =>
  Query('hold', new WholeNumberPipe({ min: 0, max: 30_000, otherwise: 0 }));
